"""Every digit task under every encoding, with one seed: the table in docs/studies/lengths.md."""

import jaxattn

PRESETS = ["copy", "reverse", "shift", "parity", "addition", "multiplication", "division"]
PRESETS += ["select-first", "select-middle", "select-last", "parity-control"]
ENCODINGS = ["none", "rope", "alibi", "t5", "sinusoidal", "ape", "rpe", "lbpe", "ipe"]

hinted_rpe = {"model.position.name": ["rpe"], "model.position.scale_hint": [3]}
changes = {"sweep": [{"model.position.name": ENCODINGS}, hinted_rpe]}
changes |= {"task.test_scales": [5, 10, 20], "evaluate.examples": 768, "evaluate.every": 1000}

print(f"| task | {' | '.join(ENCODINGS)} | rpe, hint 3 |\n" + "|---" * (len(ENCODINGS) + 2) + "|")
for preset in PRESETS:
    run = jaxattn.train(preset, changes, out=f"checkpoints/length-table/{preset}")
    final = run.metrics.accuracy_by_scale.isel(step=-1).values
    cells = ["/".join(f"{100 * share:.0f}" for share in by_scale) for by_scale in final]
    print(f"| {preset} | {' | '.join(cells)} |", flush=True)
