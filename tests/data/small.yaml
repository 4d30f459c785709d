task: {name: my_lab:Largest, length: 5}
model:
  layers: 1
  width: 8
  heads: 2
  position: {name: rope, base: 100}
train:
  steps: 300
  batch: 16
  learning_rate: 1e-2
  schedule: constant
  warmup_steps: 10
  group_size: 2
evaluate: {examples: 256}
sweep:
  model.position.base: [1, 100, 10000]
