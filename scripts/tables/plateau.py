"""Can character tokens leave the plateau without the convolution? Five attempts, one seed each."""

import jaxattn

plain = {"model.convolution": 0, "train.steps": 2000, "evaluate.probes": [], "checkpoint.every": 50}
attempts = [
    {"model.key_gain": [1]},
    {"model.position.name": ["rpe"], "model.position.init_std": [3]},
    {"model.position.name": ["alibi"]},
    {"model.position.base": [10]},
]
run = jaxattn.train("binding-char", plain | {"sweep": attempts}, out="checkpoints/plateau")

# A curriculum: 600 steps on programs of three lines, and the rest on eight.
short = {"task.lines": 3, "task.depth": 1, "train.steps": 600, "train.decay_steps": 2000}
start = jaxattn.train("binding-char", plain | short, out="checkpoints/plateau-short")
longer = {"task.lines": 8, "task.depth": 3, "train.steps": 2000}
curriculum = start.fork(600, longer, out="checkpoints/plateau-curriculum")

for trained in (run, curriculum):
    final = trained.metrics.hard_accuracy.isel(step=-1).values
    for timeline, accuracy in zip(trained.phases(), final, strict=True):
        attempt = timeline.settings if trained is run else "curriculum"
        print(f"{attempt}: {timeline.outcome}, {accuracy:.2f}")
