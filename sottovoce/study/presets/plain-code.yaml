# The papers' starting point: all 32 INT4 values, from a random start, trained on the tasks alone.
# Its code gives away the speaker's sex. It is the baseline for private-code.
name: plain-code
model: {backbone: whisper-clinical, code: shared, code_rank: 32}
privacy: {centring: 0.04}
methods:
  task: {depression: 1, per_person: 1}  # so that the other objectives' weights suit every kind of task
stages:
  # The linear heads keep their random start. The state layer can learn all that they could, and noise in
  # them would mix the spare values into the scores.
  - name: code
    windows_per_person: 32
    clip_norm: 0.6
    learning_rate: 3
    noise_drift: 0.25
    tail: 0.5
    train: {state: 1}
    objectives: {task: 1}
