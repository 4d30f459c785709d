# Chains of 1 to 4 offsets, which call for positional heads.
task: {name: number, hops: 4}
model:
  layers: 5
  heads: 1
  width: 64
  position: {name: rope, base: 10000}
train: {steps: 3000, batch: 64, learning_rate: 2e-3}
evaluate: {every: 20, growth: 0.1}
checkpoint: {every: 50}
seed: 0
