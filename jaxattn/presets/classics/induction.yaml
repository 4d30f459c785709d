# Recall a label from the context: a previous-token head and an induction head form together.
task: {name: recall, pairs: 4}
model:
  layers: 2
  width: 64
  heads: 4
  position: {name: rope, base: 100}
train: {steps: 800, batch: 64, learning_rate: 2e-3, schedule: constant}
evaluate:
  examples: 2048
  probes: [scores, previous_token, induction]
checkpoint: {every: 2}
seed: 0
sweep:
  seed: [0, 1]
