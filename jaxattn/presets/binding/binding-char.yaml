# Variable binding with one token for each character, and a convolution over the three before it.
task: {name: binding, lines: 8, variables: 12, depth: 3, tokens: char}
model:
  layers: 3
  width: 64
  heads: 4
  key_gain: 0
  convolution: 3
  position: {name: rope, base: 100}
train: {steps: 1500, batch: 64, optimizer: muon, learning_rate: 1e-2}
evaluate: {every: 50, growth: 0.2}
checkpoint: {every: 10}
seed: 0
