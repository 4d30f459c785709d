# The model of binding-characters, which a curriculum of short programs takes off its plateau.
task: {name: binding, lines: 8, variables: 12, depth: 3, tokens: char}
model:
  layers: 4
  width: 64
  heads: 4
  attention_bias: true
  embedding_scale: 0.2
  position: {name: rope, base: 100}
train:
  steps: 5000
  batch: 64
  optimizer: muon
  learning_rate: 7e-3
  final_rate_ratio: 0.1
  group_size: 1
  curriculum:
    - {stop: 600, task: {lines: 2, depth: 1, constant_probability: 1}}
    - {stop: 900, task: {lines: 3, depth: 1, constant_probability: 1}}
    - {stop: 1400, task: {lines: 3, depth: 2, constant_probability: 0.5}}
    - {stop: 2400, task: {lines: 5}}
evaluate: {every: 200, growth: 0.02, examples: 2048, probes: [], locate: false}
checkpoint: {every: 100}
seed: 0
