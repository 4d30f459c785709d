"""A scripted run: train one model and ask it about a held-out program."""

import jaxattn

overrides = {"model.position.base": 100, "train.steps": 1000, "checkpoint.every": 10}
overrides["evaluate.probes"] = []  # No head scores, which take longest to compile.
run = jaxattn.train("binding", overrides, out="checkpoints/one")

for step in (100, 1000):
    logits, activations = run.model(step)(run.examples.tokens[0])
    print(f"{run.examples[0]}   at step {step} the model says {logits[-1].argmax()}")
