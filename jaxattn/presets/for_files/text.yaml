# What `jaxattn run FILE` trains on a text file.
task: {name: text}
model: {layers: 2, width: 64, heads: 4, mlp_width: 256}
train: {steps: 1000, batch: 16, learning_rate: 5e-3}
evaluate:
  every: 20
  growth: 0.15
  examples: 512
  probes: [{name: scores, examples: 32}, {name: previous_token, examples: 32}, {name: induction, examples: 32}]
checkpoint: {every: 10}
