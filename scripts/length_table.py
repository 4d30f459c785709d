"""Every digit task under every encoding, with one seed: the table of docs/lengths.md. It resumes."""

import jaxattn

SELECTS = ["select-first", "select-middle", "select-last"]
PADDED = ["copy", "reverse", "shift", "parity", "addition", "multiplication", "division"]
NAMES = ["none", "rope", "alibi", "t5", "sinusoidal", "ape", "rpe", "lbpe", "ipe"]

hinted = [
    {"model.position.name": NAMES},
    {"model.position.name": ["rpe"], "model.position.scale_hint": [3]},
]
aligned = [{"model.position.name": ["ape", "rpe", "ipe"]}]

for form, sweep, presets in [
    ("hinted", hinted, [*PADDED, *SELECTS, "parity-control"]),
    ("aligned", aligned, PADDED),
]:
    for preset in presets:
        changes = {"task.form": form, "sweep": sweep, "evaluate.every": 100, "evaluate.growth": 1}
        run = jaxattn.train(preset, changes, out=f"checkpoints/length-table/{preset}-{form}")
        final = run.metrics.accuracy_by_scale.isel(step=-1).sel(scale=[5, 10, 20]).values
        if preset == presets[0]:
            names = [
                swept["model.position.name"]
                + " with hint" * bool(swept.get("model.position.scale_hint"))
                for swept in run.members
            ]
            print(f"\n| {form} | {' | '.join(names)} |\n" + "|---" * (1 + len(names)) + "|")
        cells = [" ".join(f"{100 * share:.0f}" for share in row) for row in final]
        print(f"| {preset} | {' | '.join(cells)} |", flush=True)
