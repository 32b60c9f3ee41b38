name: t-mae
note: >-
  MP-IB's own backbone from a random start, with and without T-MAE on all the training people's speech. The
  rows without DP train on pooled data, as in the paper.
labelled: 0.1
set:
  model: {backbone: mobilenetv3, weights: none, code: shared, code_rank: 32}
  privacy.centring: 0
  methods:
    task: {depression: 1, per_person: 1}
    tmae: {layers: 1}
  stages:
    - name: t-mae
      rounds: 40
      windows_per_person: 2
      clip_norm: 1
      optimizer: adam
      learning_rate: 0.003
      momentum: 0.9
      tail: 0
      train: {encoder: 0.2, tmae: 1, tmae.core: 1}
      objectives: {tmae: 1}
    - name: tasks
      rounds: 30
      windows_per_person: 4
      clip_norm: 1
      optimizer: adam
      learning_rate: 0.003
      momentum: 0.9
      train: {encoder: 0.33, state: 1, heads: 1}
      objectives: {task: 1}
variants:
  - name: No pretraining
    pooled: true
    without: [tmae]
    set: {privacy.epsilon: inf}
  - name: T-MAE
    pooled: true
    set: {privacy.epsilon: inf}
  - name: No pretraining, with DP
    without: [tmae]
  - name: T-MAE, with DP
    against: No pretraining, with DP
attacks: shown
columns: [spearman, auc]
