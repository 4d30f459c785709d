"""The part of the study `binding` that asks whether the shortcut outlives the heuristic phase."""

import jax.numpy as jnp
import numpy as np
import xarray as xr

import jaxattn
from jaxattn import report
from jaxattn.probes.behaviour import gives_answer
from jaxattn.probes.contract import Measurements
from jaxattn.probes.counterfactuals import SelectiveProbe, counterfactuals_of, has_answer
from jaxattn.studies.study import Study, median

CHECKPOINTS = 40
OWN_LINE = "line 1's constant, where it is the answer"
OTHER_ROOT = "the answer's constant, on a later line"
# The constant that changes, and the programs in which it does.
CASES = {
    OWN_LINE: ("line_1", "answer_line=1"),
    "line 1's constant, where the answer is on line 2": ("line_1", "answer_line=2"),
    "line 1's constant, where the answer is later": ("line_1", "answer_line>2"),
    OTHER_ROOT: ("root", "answer_line>2"),
}


class DirectRead(SelectiveProbe):
    """Change one constant, and let only the query see it. All other lines keep their activations.

    `direct_moved` is the share of answers that follow the change.
    """

    counterfactual: str = "line_1"

    def measure(
        self, model: jaxattn.Model, task: jaxattn.Task, examples: jaxattn.Example
    ) -> Measurements:
        changed = counterfactuals_of(task, examples, self.counterfactual)
        is_held = jnp.all(changed.tokens == examples.tokens, axis=-1).at[:, -1].set(False)
        edits = [
            jaxattn.Edit(site, activation, is_held[..., None])
            for site, activation in model(examples).activations.items()
            if site.endswith(".input")
        ]
        logits = model(changed, edits=edits, last=1).logits
        is_moved = gives_answer(task, logits, changed.answer, changed)
        return {"direct_moved": is_moved.mean(where=has_answer(changed))}


def persistence(study: Study, run: jaxattn.Run, members: list[int]) -> None:
    """The shortcut reads line 1 from the query. The rule passes its constant down the chain."""
    stored = np.array(run.stored_steps(members[0]))
    places = np.geomspace(1, len(stored), CHECKPOINTS).round().astype(int) - 1
    steps = stored[np.unique(places)]
    moved = {}
    for case, (counterfactual, line) in CASES.items():
        probe = DirectRead(counterfactual=counterfactual, where=("depth>=2", line))
        moved[case] = run.replay(probe, steps, members).direct_moved

    own = moved[OWN_LINE]
    claim = "8. Answers moved by a change to line 1 that only the query sees"
    during = np.median([in_heuristic_phase(own, run.phases()[one]) for one in members])
    untrained = {"untrained": median(own.isel(step=0))}
    study.check(f"{claim}, in the heuristic phase", during, ">=", 0.5, untrained, role="premise")
    final = {case: median(curve.isel(step=-1)) for case, curve in moved.items()}
    control = {OTHER_ROOT: final[OTHER_ROOT]}
    study.check(f"{claim}, at the end", final[OWN_LINE], ">=", 0.5, control)
    study.report("8. The same at the end, by the constant and the answer's line", final)

    figure, ax = report.panels(1, 1)
    report.plot_curves(moved, "step", ax)
    ax.set(xscale="log", ylim=(0, 1.02), ylabel="answers that follow the change")
    study.draw("persistence", figure)


def in_heuristic_phase(values: xr.DataArray, timeline: jaxattn.Timeline) -> xr.DataArray:
    """Return a member's value in the middle of its first such phase, or else at its first step."""
    phases = [phase for phase in timeline.phases if phase.heuristic == "line_1"]
    middle = (phases[0].start + phases[0].end) // 2 if phases else 0
    return values.sel(member=timeline.member).sel(step=middle, method="nearest", drop=True)
