name: mp-ib-capacity
note: >-
  The shape of MP-IB's Tables 10 and 11: 128 bits, shared out in four ways. A study's state always has 32
  values, so these are baseline heads on the public encoder.
variants:
  - {name: 32 x INT4, baseline: bottleneck, values: 32, bits: 4}
  - {name: 8 x FP16, baseline: bottleneck, values: 8, bits: 16}
  - {name: 16 x INT8, baseline: bottleneck, values: 16, bits: 8}
  - {name: 64 x INT2, baseline: bottleneck, values: 64, bits: 2}
transformer: false
columns: [spearman, auc, speaker_eer, speaker_top1]
