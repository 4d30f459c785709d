# Chains of 1 to 4 matching letters, which call for symbolic heads.
task: {name: letter, hops: 4}
model:
  layers: 5
  heads: 1
  width: 64
  key_gain: 0  # Attention starts out uniform. Random keys would give symbolic heads a start.
  position: {name: rope, base: 10000}
train: {steps: 2000, batch: 64, optimizer: muon, learning_rate: 1e-2}
evaluate: {every: 20, growth: 0.1}
checkpoint: {every: 10}
seed: 0
