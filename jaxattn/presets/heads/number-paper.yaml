# The number task with the GPT-J of Urrutia et al. (2605.31558).
task: {name: number, hops: 4}
model:
  layers: 12
  heads: 1
  width: 128
  mlp_width: 512
  mlp_bias: true
  block: parallel
  norm: layer
  norm_epsilon: 1e-5
  readout_bias: true
  init_std: 0.02
  dropout: 0.1
  embedding_dropout: false  # The paper's code misspells that setting, so it likely had none.
  position: {name: rope, base: 10000, pairing: interleaved}
train:
  steps: 6750
  batch: 64
  learning_rate: 1e-4
  optimizer: {name: adamw, beta1: 0.95, beta2: 0.999}
  weight_decay: 1e-4
  warmup_steps: 750
  schedule: linear
evaluate: {every: 50}
checkpoint: {every: 100}
seed: 0
