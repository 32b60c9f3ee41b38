name: mp-ib
note: >-
  MP-IB's ablation: a plain FP16 state, then INT4 precision alone, OPL alone, and both. Each person needs
  several recordings. The rows without DP train on pooled data, as in the paper.
extends: plain-code
set:
  model.backbone: whisper-tiny  # OPL needs its public trait head
  stages: {rounds: 30, windows_per_person: 16, learning_rate: 6, noise_drift: 0.07}
  stages.train.opl: 0.5
  methods.opl.rank: 32
variants:
  - name: Plain FP16
    pooled: true
    set: {privacy.epsilon: inf, model.state_width: fp16}
  - name: INT4
    pooled: true
    set: {privacy.epsilon: inf}
  - name: OPL
    pooled: true
    set: {privacy.epsilon: inf, model.state_width: fp16, stages.objectives.opl: 0.003}
  - name: INT4 and OPL
    pooled: true
    set: {privacy.epsilon: inf, stages.objectives.opl: 0.003}
  - name: Plain FP16, with DP
    set: {model.state_width: fp16}
  - name: INT4, with DP
    against: Plain FP16, with DP
  - name: OPL, with DP
    against: Plain FP16, with DP
    set: {model.state_width: fp16, stages.objectives.opl: 0.003}
  - name: INT4 and OPL, with DP
    against: Plain FP16, with DP
    set: {stages.objectives.opl: 0.003}
attacks: shown
transformer: false
columns: [spearman, speaker_eer]
