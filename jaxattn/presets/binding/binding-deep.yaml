# Variable binding with the paper's programs: 16 lines, 26 variables, chains up to 4 deep.
task: {name: binding, lines: 16, variables: 26, depth: 4}
model:
  layers: 5
  width: 64
  heads: 4
  key_gain: 0
  position: {name: rope, base: 100}
train: {steps: 10000, batch: 64, optimizer: muon, learning_rate: 5e-3, weight_decay: 0.03}
evaluate: {every: 50, growth: 0.25}
checkpoint: {every: 20}
seed: 0
