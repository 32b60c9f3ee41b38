name: ussd
note: >-
  USSD's ablation: the plain code, the paper's adversarial baseline, and USSD. Each person needs several
  recordings. The rows without DP train on pooled data, as in the paper.
extends: plain-code
set:
  stages: {rounds: 30, windows_per_person: 16, learning_rate: 6, noise_drift: 0.07}
  stages.train.adversary: 0.4
  methods.adversary.decay: 0.15
variants:
  - name: Plain
    pooled: true
    set: {privacy.epsilon: inf}
  - name: Adversarial
    pooled: true
    set: {privacy.epsilon: inf, stages.objectives.adversary: 0.3}
  - name: USSD
    pooled: true
    set: {privacy.epsilon: inf, stages.objectives.ussd: 30}
  - name: Plain, with DP
  - name: Adversarial, with DP
    against: Plain, with DP
    set: {stages.objectives.adversary: 0.3}
  - name: USSD, with DP
    against: Plain, with DP
    set: {stages.objectives.ussd: 10}
attacks: shown
transformer: false
columns: [auc, speaker_eer]
