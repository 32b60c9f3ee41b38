name: ussd
note: >-
  The shape of USSD's Table 1, on the public encoder. DeID and G_VD are against a random float state head.
  The control is that head with another seed, so where its DeID is high too, DeID shows no privacy.
set:
  model: {code: shared, state_width: fp16}
  privacy.epsilon: inf
variants:
  - {name: No disentanglement, set: {stages.objectives: {task: 1}}}
  - {name: Adversarial, set: {stages.objectives: {task: 1, adversary: 0.01}, stages.train.adversary: 1}}
  - {name: USSD at the published weight, set: {stages.objectives: {task: 1, ussd: 0.000004}}}
  - {name: USSD at weight 1, set: {stages.objectives: {task: 1, ussd: 1}}}
transformer: false
columns: [macro_f1, auc, speaker_eer, deid, deid_control, gvd_db]
