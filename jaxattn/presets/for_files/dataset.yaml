# What `jaxattn run FILE` trains on a table or an .npz file.
task: {name: dataset}
model: {layers: 2, width: 64, heads: 4, mlp_width: 128, position: {name: rope, base: 100}}
train: {steps: 2000, batch: 64, learning_rate: 3e-3}
checkpoint: {every: 10}
