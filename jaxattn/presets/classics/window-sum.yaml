# Moving-window sums under linear attention: the loss stays on a plateau, and then drops.
task: {name: window_sum}
model: {layers: 1, width: 32, heads: 1, mlp_width: 128, attention: linear, position: ape}
train: {steps: 2000, batch: 64, learning_rate: 3e-3, schedule: constant}
evaluate: {examples: 256}
