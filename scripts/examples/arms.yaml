# Does the transition need each parent's top head? The placebo is the weakest head of its layer.
ablate:
  train.steering: [{name: ablate, heads: {probe: patch}}]
freeze:
  train.steering: [{name: freeze, heads: {probe: patch}}]
placebo:
  train.steering: [{name: ablate, heads: {probe: patch, placebo: true}}]
