# Variable binding under RoPE, APE, RPE and IPE.
#
# Binding depends on content, so no positional relation function is ideal for it. The one that IPE
# gets here labels each key as self, previous line or other.
task: {name: binding, lines: 8, variables: 12, depth: 3}
model:
  layers: 3
  width: 32
  heads: 2
  position: {name: rope, base: 100}
train: {steps: 3000, batch: 64, learning_rate: 5e-3}
checkpoint: {every: 1}
seed: 0
sweep:
  model.position.name: [rope, ape, rpe, ipe]
