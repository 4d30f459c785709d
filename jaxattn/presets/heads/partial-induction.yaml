# Partial induction under one RoPE plane, by angle, and under two planes.
task: {name: partial_induction, length: 32, symbols: 16, values: 4, occurrences: 3}
model:
  layers: 1
  heads: 1
  width: 32
  query_key_width: 2  # One plane. Spare features that do not turn would solve Retrieval at any angle.
  norm: none
  residual: false
  attend_to_self: false
  position: {name: rope}
train: {steps: 1500, batch: 64, learning_rate: 3e-2, weight_decay: 0, group_size: 4}
evaluate: {every: 20, growth: 0.2}
checkpoint: {every: 20}
seed: 0
sweep:
  - model.position.base_angle: [0, 0.025, 0.05, 0.1, 0.25, 1]
  - model.query_key_width: [4]
    model.position.angles: [[0.0098, 0]]  # The base angles 0.1 and 0.
