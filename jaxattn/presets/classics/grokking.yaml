# Sums modulo 37, with and without weight decay: memorise half the table, and generalise later.
task: {name: modular, modulus: 37, train_share: 0.5}
model:
  layers: 1
  width: 64
  heads: 4
  mlp_width: 256
  activation: relu
  norm: none
  position: {name: ape}
train: {steps: 6000, batch: 256, learning_rate: 3e-3, schedule: constant, weight_decay: 1}
evaluate:
  probes: [scores, weight_norms]
checkpoint: {every: 10}
seed: 0
sweep:
  train.weight_decay: [1, 0]
