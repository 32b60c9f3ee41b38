# This study was run on synthetic data.
version: 1
name: synthetic sample
front_end:
  input: mel
  fft_samples: 400
  hann_samples: 400
  hop_samples: 320
  mels: 64
  floor_db: 80.0
  window_frames: 96
  wav2vec2_model: facebook/wav2vec2-base-960h
model:
  backbone: compact
  weights: public
  adapter_rank: 4
  code: narrow
  state_width: int4
  state_norm: false
  state_dropout: 0.0
  head_width: 0
  state_quantization: qat
  encoder_quantization: ptq
  fusion: false
  dynamic_precision: false
  trait_noise: 0.0
privacy:
  epsilon: 3.0
  delta: 1.0e-05
  max_sites_per_participant: 1
  private_evaluation: false
stages:
- name: adapt
  share: 1.0
  rounds: 3
  sample_rate: 1.0
  windows_per_person: 64
  clip_norm: 0.15
  optimizer: sgd
  learning_rate: 0.3
  noise_drift: 0.07
  momentum: 0.5
  tail: 0.5
  train:
    adapter: 0.1
    state: 1.0
    heads: 0.2
  objectives:
    task: 1.0
    tmae: 0.1
    vib: 0.001
    mine: 0.003
    ussd: 0.01
    opl: 0.001
    stability: 0.01
    smoothness: 0.003
methods:
  task:
    agitation: 1.0
    depression: 0.04
    agitation_loss: cross-entropy
  tmae:
    patch: 16
    masked: 0.75
    layers: 2
    width: 64
    heads: 4
  vib: {}
  mine:
    source: attributes
    text_model: sentence-transformers/all-mpnet-base-v2
    time_aware: true
    critic:
    - 64
    - 32
    ramp: 0.25
  ussd:
    speaker_model: shipped
  opl:
    rank: 2
  stability:
    temperature: 0.07
  smoothness: {}
voting:
  seeds: 1
  rule: mean
  text_model: null
sites: 2
holdout: 0.34
seed: null
