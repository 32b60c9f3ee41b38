name: hiding
note: What private-code's setting hiding costs and hides. At 0 it is the plain code.
extends: private-code
set:  # a shorter stage than the preset's, since there are forty runs
  stages: {rounds: 30, sample_rate: 0.25, windows_per_person: 8, learning_rate: 6}
sweep:
  hiding: [0, 0.03, 1, 10]
variants:
  - {name: No DP, pooled: true, set: {privacy.epsilon: inf}}
  - {name: With DP, against: "With DP, hiding 0"}
attacks: shown
transformer: false
columns: [auc, sex_accuracy, age_accuracy]
