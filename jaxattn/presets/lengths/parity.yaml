# Running parity, as in ^111=101: trained to scale 5, tested to 20.
task: {name: parity, scale: 5, test_scales: [5, 10, 15, 20], form: hinted}
model:
  layers: 1
  width: 64
  heads: 8
  mlp_width: 128
  key_gain: 0
  length_scaling: true
  position: {name: ipe, init_std: 3}
train: {steps: 800, batch: 40, optimizer: muon, learning_rate: 1e-2}
evaluate: {every: 25, growth: 0.25, examples: 512, probes: []}
checkpoint: {every: 10}
seed: 0
