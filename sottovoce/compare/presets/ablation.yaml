# Each of the default study's methods, off in turn.
name: ablation
set: {privacy.epsilon: 8}
variants:
  - {name: The default}
  - {name: Without T-MAE, without: [tmae]}
  - {name: Without VIB and TimeAwareMINE, without: [vib, mine]}
  - {name: Without USSD, without: [ussd]}
  - {name: "Without OPL, stability and smoothness", without: [opl, stability, smoothness]}
  - {name: The task alone, set: {stages.objectives: {task: 1}}}
  - {name: A shared code, set: {model.code: shared}}
columns: [auc, spearman, sex_accuracy, speaker_eer, speaker_eer_long]
