# Variable binding at the size of Wu et al. (2505.20896): 37.8M parameters. Meant for an accelerator.
#
# The task, the model's shape, the batch and the steps are the paper's. The rest is our choice.
task: {name: binding, lines: 16, variables: 26, depth: 4, tokens: char}
model:
  layers: 12
  width: 512
  heads: 8
  mlp_width: 2048
  norm: layer
  dropout: 0.1
  position: {name: rope, base: 10000}
train: {steps: 105400, batch: 64, learning_rate: 1e-4, warmup_steps: 750, schedule: linear}
evaluate: {every: 200}
checkpoint: {every: 1000}
seed: 0
