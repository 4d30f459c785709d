# Markov chains in context: a model guesses evenly, then goes by unigrams, and then by bigrams.
task: {name: markov}
model: {layers: 2, width: 16, heads: 1, position: {name: rpe, init_std: 0.1}}
train: {steps: 1500, batch: 32, learning_rate: 2e-3, schedule: constant}
evaluate:
  examples: 256
  probes: [{name: previous_token, examples: 32}, {name: induction, examples: 32}]
sweep:
  seed: [0, 1]
