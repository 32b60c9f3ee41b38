# The model of plain-code, trained with VIB, TimeAwareMINE and USSD so that its code says little about the
# speaker. Set hiding to trade that against accuracy.
name: private-code
extends: plain-code
methods:
  vib: {shrinkage: 10000}
  mine: {critic: [], decay: 0.15, segments: 4}
stages:
  - name: code
    windows_per_person: 32
    clip_norm: 0.6
    learning_rate: 3
    noise_drift: 0.25
    tail: 0.5
    train: {state: 1, mine: 0.025}
    objectives: {task: 1, vib: 0.003, mine: 0.3, ussd: 1}
