# Variable binding with one token for each character and no convolution. The plateau is long.
task: {name: binding, lines: 8, variables: 12, depth: 3, tokens: char}
model:
  layers: 4
  width: 64
  heads: 4
  attention_bias: true  # With small embeddings, biases let a head attend by offset alone.
  embedding_scale: 0.2
  position: {name: rope, base: 100}
train: {steps: 50000, batch: 64, optimizer: muon, learning_rate: 5e-3, schedule: constant, group_size: 1}
evaluate: {every: 50, growth: 0.06, probes: []}
checkpoint: {every: 50}
seed: 0
