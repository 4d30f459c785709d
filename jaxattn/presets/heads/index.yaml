# Index under one RoPE plane, by angle: it needs a positional head.
task: {name: index, length: 32, symbols: 16}
model:
  layers: 1
  heads: 1
  width: 32
  query_key_width: 2  # One plane. Spare features that do not turn would solve Retrieval at any angle.
  norm: none
  residual: false
  attend_to_self: false
  position: {name: rope}
train: {steps: 3000, batch: 64, learning_rate: 3e-2, weight_decay: 0, group_size: 4}
evaluate: {every: 20, growth: 0.2}
checkpoint: {every: 20}
seed: 0
sweep:
  model.position.base_angle: [0, 0.1, 0.25, 0.5, 1, 1.5, 2, 4]
