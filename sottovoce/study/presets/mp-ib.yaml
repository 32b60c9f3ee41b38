# MP-IB as published: MobileNetV3 from scratch, T-MAE and then the mixed-precision heads.
name: mp-ib
front_end: {fft_samples: 512, hop_samples: 160, mels: 96, window_frames: 64}
model:
  backbone: mobilenetv3
  weights: none
  code: shared
  state_norm: true
  state_dropout: 0.3
  head_width: 128
  fusion: true
  dynamic_precision: true
methods:
  task: {agitation_loss: squared, depression: 1, pooled: false}
  tmae: {layers: 4, width: 256, heads: 4}
  opl: {rank: 32}
stages:
  - name: tmae
    rounds: 100
    sample_rate: 0.38  # a batch of 256 among 666 people
    windows_per_person: 2
    clip_norm: 1
    optimizer: adam
    learning_rate: 0.0001
    momentum: 0.9
    noise_drift: 0.07
    tail: 0
    train: {encoder: 1, tmae: 1, tmae.core: 1}
    objectives: {tmae: 1}
  - name: mp-ib
    rounds: 60
    sample_rate: 0.1  # a batch of 64
    windows_per_person: 20  # room for one run of 16, the longest that fusion pools
    clip_norm: 1
    optimizer: adam
    learning_rate: 0.001
    momentum: 0.9
    noise_drift: 0.07
    tail: 0
    train: {encoder: 1, trait: 1, state: 1, fusion: 1, heads: 1, opl: 1}
    objectives: {task: 1, stability: 0.5, smoothness: 0.3, opl: 1}
