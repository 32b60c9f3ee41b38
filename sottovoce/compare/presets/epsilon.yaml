# What privacy costs: the study at each budget.
name: epsilon
sweep:
  privacy.epsilon: [1, 3, 8, inf]
columns: [auc, spearman, sex_accuracy, speaker_eer, speaker_eer_long]
