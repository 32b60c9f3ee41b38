name: mp-ib-ablation
note: >-
  The shape of MP-IB's Table 13, on the public encoder. That encoder is pretrained already, so leaving out
  T-MAE only removes its term at the sites.
set:
  model: {code: shared, state_norm: true, fusion: true, dynamic_precision: true}
  privacy.epsilon: inf
  stages.objectives: {task: 1, tmae: 0.1, opl: 0.001, stability: 0.01, smoothness: 0.003}
  stages.train.fusion: 0.1
variants:
  - {name: Full MP-IB}
  - {name: Without T-MAE, without: [tmae]}
  - {name: Without OPL, without: [opl]}
  - {name: Without dynamic precision, set: {model.dynamic_precision: false}}
  - {name: Without fusion, set: {model.fusion: false}}
  - {name: Without mixed precision, set: {model: {state_width: fp16, dynamic_precision: false}}}
transformer: false
columns: [spearman, auc, speaker_eer]
