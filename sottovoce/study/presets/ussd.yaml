# USSD as published: a CNN-LSTM from scratch, the cosine loss, and a majority of five seeds.
name: ussd
front_end: {fft_samples: 1024, hann_samples: 1024, hop_samples: 512, mels: 40, window_frames: 120}
model: {backbone: cnn-lstm, weights: none, code: shared, state_width: fp16}
methods:
  task: {depression: 1, pooled: false}
voting: {seeds: 5, rule: majority}
stages:
  - name: ussd
    rounds: 100
    sample_rate: 0.19  # a batch of 20 among 107 people
    windows_per_person: 4
    clip_norm: 1
    optimizer: adam
    learning_rate: 0.001
    momentum: 0.9
    noise_drift: 0.07
    tail: 0
    train: {encoder: 1, state: 1, heads: 1}
    objectives: {task: 1, ussd: 0.000004}
