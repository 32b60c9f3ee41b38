name: mp-ib-bits
note: >-
  The shape of MP-IB's Table 9, on the public encoder. Attackers see the state at its full width, although a
  device shows at most four bits of each value.
set:
  model: {code: shared, state_norm: true}
  privacy.epsilon: inf
  stages.objectives: {task: 1, opl: 0.001, stability: 0.01, smoothness: 0.003}
sweep:
  model.state_width: [int2, int3, int4, int5, int6, int8, fp16]
transformer: false
columns: [spearman, auc, speaker_eer, speaker_top1]
