# The default study after a noised mean. A study with its own tasks, gate: voice and no stages gets this one.
name: vowels
model: {backbone: whisper-tiny, code_values: 4, code_rank: 8}
privacy: {calibration: 0.1}
front_end: {gate: voice}
stages:
  - {name: centre, share: 0.15, rounds: 2, clip_norm: 25, learning_rate: 25, noise_drift: 2, momentum: 0,
     tail: 0, train: {centre: 1}, objectives: {cohort_mean: 1}}
  - {share: 0.85, learning_rate: 1, noise_drift: 0.05, tail: 0.25}
