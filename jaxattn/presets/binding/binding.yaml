# Variable binding at four RoPE bases: when does each model drop its shortcut?
task: {name: binding, lines: 8, variables: 12, depth: 3}
model:
  layers: 3
  width: 32
  heads: 2
  position: {name: rope, base: 100}
train: {steps: 3000, batch: 64, learning_rate: 5e-3}
checkpoint: {every: 1}
seed: 0
sweep:
  model.position.base: [1, 10, 100, 10000]
