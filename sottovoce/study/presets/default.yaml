# The defaults of the day, where they differ from the schema's. All four methods run on the public weights.
name: default
model: {backbone: whisper-tiny, code_values: 4, code_rank: 8}
privacy: {calibration: 0.1}
methods:
  task: {depression: 0.055}
stages:
  - learning_rate: 1
    noise_drift: 0.05
    tail: 0.25
