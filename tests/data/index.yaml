task: {name: index, length: 3, symbols: 3}
model: {layers: 1, width: 16, heads: 2, position: {name: rope, base: 10}}
train: {steps: 20, batch: 32, learning_rate: 3e-2, warmup_steps: 4, schedule: constant, group_size: 1}
evaluate: {examples: 48, probes: []}
