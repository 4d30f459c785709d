"""A vmapped sweep: the median transition step at two RoPE bases, over three seeds."""

import jaxattn

overrides = {
    "sweep": {"model.position.base": [1, 100], "seed": [0, 1, 2]},
    "train.steps": 1500,
    "train.group_size": 2,
    "checkpoint.every": 10,
    "evaluate.probes": [],  # Phases need no head scores.
}
run = jaxattn.train("binding", overrides, out="checkpoints/sweep")

print(run.transitions().to_dataframe())
jaxattn.report.save_figure(jaxattn.report.plot_transitions(run.phases()), run.path / "transitions")
