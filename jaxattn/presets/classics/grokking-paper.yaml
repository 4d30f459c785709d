# Sums modulo 113, at the size of Nanda et al. (arXiv 2301.05217), in full batches.
task: {name: modular, modulus: 113, train_share: 0.3}
model:
  layers: 1
  width: 128
  heads: 4
  mlp_width: 512
  activation: relu
  norm: none
  position: {name: ape}
train:
  steps: 40000
  batch: all
  optimizer: {name: adamw, beta2: 0.98}
  learning_rate: 1e-3
  schedule: constant
  warmup_steps: 10
  weight_decay: 1
  clip_norm: null
evaluate:
  every: 100
  probes: [scores, weight_norms]
checkpoint: {every: 100}
seed: 0
