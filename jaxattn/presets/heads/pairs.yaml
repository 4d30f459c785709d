# Category pairs under L-BFGS, by what attention may use: where does the table end up?
task: {name: pairs, categories: 4, length: 6}
model: {name: pair_block, mlp_width: 32, norm: layer, softmax: false}
train:
  steps: 500
  batch: 1000
  fixed_batch: true
  optimizer: lbfgs
  learning_rate: 1  # The first step that the line search tries.
  schedule: constant
  warmup_steps: 0
  weight_decay: 0
  clip_norm: null
evaluate: {every: 10, growth: 0.2, examples: 1024, probes: [pair_solution]}
checkpoint: {every: 1}
seed: 0
sweep:
  model.attends_to: [anything, positions, categories]
