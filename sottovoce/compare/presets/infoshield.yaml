name: infoshield
note: >-
  InfoShield's ablation: the plain code, with one method added in each row. The rows without DP train on
  pooled data, as in the paper.
extends: private-code
set:  # a shorter stage than the preset's, since there are fifty runs
  stages: {rounds: 30, sample_rate: 0.25, windows_per_person: 8, learning_rate: 6}
variants:
  - name: Plain
    pooled: true
    set: {privacy.epsilon: inf, stages.objectives: {task: 1}}
  - name: VIB
    pooled: true
    set: {privacy.epsilon: inf, stages.objectives: {task: 1, vib: 0.003}}
  - name: Standard MINE
    pooled: true
    set: {privacy.epsilon: inf, stages.objectives: {task: 1, mine: 0.3}, methods.mine.time_aware: false}
  - name: TimeAwareMINE
    pooled: true
    set: {privacy.epsilon: inf, stages.objectives: {task: 1, mine: 0.3}}
  - name: VIB and TimeAwareMINE
    pooled: true
    set: {privacy.epsilon: inf, stages.objectives: {task: 1, vib: 0.003, mine: 0.3}}
  # The noise lowers the learning rate, so MINE can have more weight before the model overshoots.
  - name: Plain, with DP
    set: {stages.objectives: {task: 1}}
  - name: VIB, with DP
    against: Plain, with DP
    set: {stages.objectives: {task: 1, vib: 0.003}}
  - name: Standard MINE, with DP
    against: Plain, with DP
    set: {stages.objectives: {task: 1, mine: 1}, methods.mine.time_aware: false}
  - name: TimeAwareMINE, with DP
    against: Plain, with DP
    set: {stages.objectives: {task: 1, mine: 1}}
  - name: VIB and TimeAwareMINE, with DP
    against: Plain, with DP
    set: {stages.objectives: {task: 1, vib: 0.003, mine: 1}}
attacks: shown
transformer: false
columns: [auc, sex_accuracy, age_accuracy]
