name: mp-ib-baselines
note: The shape of MP-IB's Tables 5 and 7. Every row trains on pooled data without DP.
set:
  model: {code: shared, state_norm: true}
  privacy.epsilon: inf
  stages.objectives: {task: 1, opl: 0.001, stability: 0.01, smoothness: 0.003}
variants:
  - {name: MP-IB, pooled: true}
  - {name: Prosody forest, baseline: prosody-forest}
  - {name: Shallow CNN, baseline: shallow-cnn}
  - {name: Beta-VAE, baseline: beta-vae}
  - {name: Gradient reversal, baseline: gradient-reversal}
  - {name: Vector quantization, baseline: vq}
  - {name: Linear head on the encoder, baseline: linear-head}
  - {name: Loudness meter, baseline: loudness}
transformer: false
columns: [spearman, rmse, speaker_eer, speaker_top1, speaker_top5, speaker_bits, membership_auc]
