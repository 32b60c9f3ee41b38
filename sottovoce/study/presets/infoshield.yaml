# InfoShield as published: a Transformer from scratch, VIB and TimeAwareMINE on transcripts.
# It needs transcripts and the text extra. For Italian, set methods.mine.text_model to
# sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2.
name: infoshield
front_end: {hop_samples: 160, mels: 80, window_frames: 128}
model: {backbone: transformer, weights: none, code: shared, state_width: fp16}
methods:
  task: {depression: 1, pooled: false}
  mine: {source: transcripts, critic: [256, 128, 64]}
stages:
  - name: infoshield
    rounds: 100
    sample_rate: 0.27  # a batch of 32 among 118 people
    windows_per_person: 4
    clip_norm: 1.2
    optimizer: adam
    learning_rate: 0.0001
    momentum: 0.9
    noise_drift: 0.07
    tail: 0
    train: {encoder: 1, state: 1, heads: 1, vib: 1, vib.core: 1, mine: 2, mine.core: 2}
    objectives: {task: 1, vib: 0.001, mine: 0.01}
