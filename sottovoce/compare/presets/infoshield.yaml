name: infoshield
note: >-
  The shape of InfoShield's Tables 1 and 2, on the public encoder. As in the paper, only the two DP rows
  have noise, but here it protects whole participants.
set:
  model: {code: shared, state_width: fp16}
  privacy.epsilon: inf
variants:
  - {name: Normal, set: {stages.objectives: {task: 1}}}
  - {name: Raw features, baseline: raw-features}
  - {name: DP at epsilon 1, set: {stages.objectives: {task: 1}, privacy.epsilon: 1}}
  - {name: DP at epsilon 8, set: {stages.objectives: {task: 1}, privacy.epsilon: 8}}
  - {name: VIB only, set: {stages.objectives: {task: 1, vib: 0.001}}}
  - {name: Standard MINE, set: {stages.objectives: {task: 1, mine: 0.01}, methods.mine.time_aware: false}}
  - {name: TimeAwareMINE, set: {stages.objectives: {task: 1, mine: 0.01}}}
  - {name: InfoShield, set: {stages.objectives: {task: 1, vib: 0.001, mine: 0.01}}}
columns: [f1, accuracy, ppv, sensitivity, sex_accuracy, age_accuracy]
