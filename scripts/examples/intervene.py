"""Which heads cause the transition? Fork before it with one head ablated or frozen, and compare.

Run scripts/demo first, or give a run of the `binding` preset:

    python scripts/examples/intervene.py [RUN]
"""

import sys

import jaxattn

run = jaxattn.open_run(sys.argv[1] if len(sys.argv) > 1 else "checkpoints/binding")
member = run.members.index({"model.position.base": 100})
step = run.phases()[member].heuristic_end
if step is None:
    sys.exit("The base-100 member has no heuristic phase that ends. Train it for longer.")

# The head whose patching moves the answer most, once the model is systematic.
effect = run.replay("patch", [run.steps[-1]], [member]).patch_effect.squeeze()
layer, head = (int(index) for index in effect.argmax(...).values())

changes = [
    {},  # The control, which reproduces the parent.
    {"model.ablated_heads": [[[layer, head]]]},
    {"model.frozen_heads": [[[layer, head]]]},
    {"model.position.plane_mask": [[1, 1, 1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1, 1, 1]]},
]
forks = run.fork(step, {"sweep": changes}, members=[member], out=f"{run.path}-interventions")

print(f"Forked at step {step}.")
for timeline in forks.phases():
    changed = {k: v for k, v in timeline.settings.items() if isinstance(v, list)}
    print(f"{changed or 'control'}: systematic at {timeline.transition_step or 'no step'}")
