task: {name: my_lab:Largest, length: 6}
model:
  layers: 1
  width: 16
  position: {name: my_lab:Recency}
train: {steps: 300, learning_rate: 1e-2, warmup_steps: 20}
evaluate:
  probes: [scores, my_lab:AttentionOnAnswer]
sweep:
  model.position.slope: [0, 2]
  seed: [0, 1]
