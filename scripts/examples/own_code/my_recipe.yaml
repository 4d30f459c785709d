task: {name: index, length: 6, symbols: 8}
model: {name: my_recipe:PostNorm, position: {name: rope, base: 10}}
train:
  steps: 400
  learning_rate: 3e-3
  optimizer: my_recipe:GuardedLion
  schedule: {name: my_recipe:Halving, every: 200}
  penalties: [{name: my_recipe:AttentionEntropy, start: 50}]
evaluate: {examples: 512}
sweep:
  train.penalties.0.weight: [0, 0.1]  # A control and a dose, in one compilation.
