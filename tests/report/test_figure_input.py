"""A newcomer's slips with the figures and the theory end in an error that says what to do."""

import inspect

import numpy as np
import pytest
import xarray as xr

from jaxattn import InputError, Run, report, tasks, theory
from jaxattn.analysis.timeline import Timeline

SIZES = {"member": 2, "step": 3, "layer": 2, "head": 2, "plane": 2, "scale": 2}
SIZES |= {"example": 4, "direction": 2, "key": 3, "axis": 2}


def array(*dims):
    """Member 1 has diverged."""
    coords = {dim: range(SIZES[dim]) for dim in ("member", "step", *dims)}
    values = np.random.default_rng(0).random([SIZES[dim] for dim in coords])
    values[1] = np.nan
    return xr.DataArray(values, coords)


HEADS = array("layer", "head")
PLANES = array("layer", "head", "plane")
METRICS = xr.Dataset(
    dict.fromkeys(["positional", "symbolic", "swappable_attention"], HEADS)
    | dict.fromkeys(["plane_positional", "plane_symbolic", "plane_share"], PLANES)
    | {
        "accuracy": array(),
        "accuracy_by_scale": array("scale"),
        "plane_angle": array("plane"),
        "subspace_point": array("layer", "example", "direction"),
        "subspace_label": array("example").round(),
        "rotated_query": array("layer", "axis"),
        "rotated_key": array("layer", "key", "axis"),
    }
)
FINE = Timeline(member=0, settings={"seed": 0}, outcome="chance", last_step=2)
LOST = Timeline(member=1, settings={"seed": 1}, outcome="diverged", last_step=2, diverged_step=0)
BOTH = [FINE, LOST]
ONE = METRICS.isel(member=0, step=-1, layer=0)
NONE = METRICS.isel(member=1, step=-1, layer=0)
MAP = HEADS[0, 0]
EYE = np.eye(3)

SLIPS = [
    (
        "plot_overview",
        (object.__new__(Run), BOTH),
        "run.metrics or what run.replay returns, not Run",
    ),
    ("plot_overview", (METRICS, FINE), "list of timelines"),
    ("plot_overview", (METRICS, []), "at least one timeline"),
    ("plot_overview", (METRICS, BOTH, report.panels(1, 2)), "Each of axes"),
    ("plot_overview", (METRICS, BOTH, report.panels(1, 2)[1]), "and 1 more, not 2"),
    ("plot_behaviour", (METRICS, BOTH), "one member's timeline"),
    ("plot_behaviour", (METRICS.drop_vars("accuracy"), FINE), "run.replay('accuracy')"),
    ("plot_behaviour", (METRICS.sel(member=[0]), LOST), "no member 1. They have: 0"),
    ("plot_behaviour", (METRICS.isel(step=-1), FINE), "the axis 'step'"),
    ("plot_behaviour", (METRICS, FINE, report.panels(1, 2)[1]), "one Matplotlib Axes"),
    ("plot_head_scores", (METRICS, FINE, "symbollic"), "Did you mean 'symbolic'?"),
    ("plot_head_scores", (METRICS, FINE, "accuracy"), "the axis 'layer'"),
    ("plot_head_scores", (METRICS, FINE, "plane_share"), ".isel(plane=0)"),
    ("plot_head_scores", (METRICS[["accuracy"]], FINE), "run.replay('scores')"),
    ("plot_head_paths", (METRICS, FINE), "one number, not Timeline"),
    ("plot_head_paths", (METRICS, 7), "no member 7"),
    ("plot_transitions", (METRICS,), "run.phases()"),
    ("plot_curves", (METRICS.accuracy, "step"), "named arrays"),
    ("plot_curves", ({"a": [1, 2]}, "step"), "DataArray"),
    ("plot_curves", ({"a": METRICS.accuracy}, "steps"), "Did you mean 'step'?"),
    ("plot_curves", ({"a": ONE.accuracy}, "step"), "single number"),
    ("plot_scales", (METRICS[["accuracy"]], BOTH), "no stratum 'scale'"),
    ("plot_scales", (METRICS.isel(step=[0]), BOTH), "no step 2"),
    ("plot_strata", (METRICS, FINE, "depth"), "Choose from: scale."),
    ("plot_strata", (METRICS, LOST, "scale"), "diverges"),
    ("plot_map", (METRICS,), "one variable"),
    ("plot_map", (HEADS,), "two axes"),
    ("plot_map", (MAP[:0],), "empty"),
    ("plot_map", (MAP, 1), "two numbers"),
    ("plot_map", (MAP, (1, 0)), "lower one first"),
    ("plot_plane_scores", (PLANES[0],), ".isel(layer=0, head=0)"),
    ("plot_plane_scores", (PLANES[1, :, 0, 0],), "diverges"),
    ("plot_queries_and_keys", (METRICS,), "one member and one step and one layer"),
    ("plot_queries_and_keys", (ONE, 9), "no key 9"),
    ("plot_queries_and_keys", (NONE,), "diverges"),
    ("plot_subspace", (ONE, ["a"]), "no text for label 1"),
    ("plot_subspace", (ONE.isel(direction=[0]), "ab"), "rank of 2"),
    ("plot_subspace", (NONE, "ab"), "diverges"),
    ("plot_head_plane", (METRICS.mean("layer"),), "the axis 'layer'"),
    ("plot_frequencies", (METRICS[["positional"]],), "run.replay('plane_scores')"),
    ("plot_frequencies", (METRICS,), ".isel(member=0, step=0)"),
    ("plot_scores", (HEADS,), "Dataset"),
    ("plot_scores", (METRICS.sel(member=[1]),), "diverges"),
    ("panels", (0, 2), "1 or more"),
    ("index_head", (tasks.Retrieval(),), "tasks.Index(), not Retrieval"),
    ("index_head", (tasks.Index(), "0.1"), "one number"),
    ("retrieval_head", (tasks.Retrieval,), "not the class Retrieval"),
    ("partial_induction_head", ("partial_induction",), "tasks.PartialInduction()"),
    ("solve_number", (tasks.Letter(), EYE), "tasks.Number()"),
    ("solve_number", (tasks.Number(), np.zeros(17, int)), "(batch, length)"),
    ("solve_letter", (tasks.Letter(), np.zeros((1, 17), int)), "(batch, length, 2)"),
    ("solve_letter", (tasks.Letter(), np.zeros((1, 17, 2), int), -1.0), "angle from 0"),
    ("index_discrepancy", (17,), "list of lengths"),
    ("index_discrepancy", ([],), "list of lengths"),
    ("index_discrepancy", ([2.5],), "whole number"),
    ("retrieval_discrepancy", ([-4],), "2 or more"),
    ("retrieval_discrepancy", ([4], 0.1, 1), "letters"),
    ("exclusion_sides", (EYE[:1],), "square"),
    ("check_relation", ("copy",), "needs a task"),
    ("check_relation", (tasks.Copy(), lambda i: i), "function of (i, j)"),
    ("check_relation", (tasks.Copy(), None, 5), "list of scales"),
    ("check_relation", (tasks.Copy(), lambda i, j: None), "return one number"),
    ("fit_pola", (EYE, max), "target must be a function"),
    ("fit_pola", (max, max, 5, 0), "rows"),
    ("linear_complexity", (max, -1), "0 or more"),
    ("linear_complexity", (divmod, 2), "one number"),
    ("pair_solution", (tasks.Index(), "mlp"), "tasks.CategoryPairs()"),
    ("pair_solution", (tasks.CategoryPairs(), 0), "Choose from"),
    ("stationary_points", (EYE[0], 4), "square"),
    ("reduced_loss", ({"origin": (EYE[0], EYE)}, EYE), "a pair (p, V)"),
    ("reduced_loss", ((EYE[0], np.eye(2)), EYE), "target's shape"),
]


@pytest.mark.parametrize(("name", "arguments", "words"), SLIPS, ids=[slip[0] for slip in SLIPS])
def test_a_slip_is_named(name, arguments, words):
    # Only the tests check the theory's annotations, and that would get in before its own checks.
    function = inspect.unwrap(getattr(report, name, None) or getattr(theory, name))
    with pytest.raises(InputError) as refusal:
        function(*arguments)
    assert words in str(refusal.value)


def test_a_selected_member_or_layer_and_a_diverged_member_are_drawn():
    assert len(report.plot_head_scores(METRICS.sel(member=0, layer=1), FINE).axes[0].lines) == 2
    assert report.plot_overview(METRICS, BOTH).axes and report.plot_scales(METRICS, BOTH).axes


def test_scores_of_any_member_are_drawn_and_leaving_others_out_is_said():
    figure = report.plot_scores(METRICS[["positional", "symbolic"]].assign_coords(member=[4, 5]))
    assert figure.axes[0].get_title().startswith("member 4, ")


def test_no_two_layers_share_a_colour():
    scores = METRICS.isel(layer=[0] * 12, head=[0]).assign_coords(layer=range(12))
    (ax,) = report.plot_head_scores(scores, FINE).axes
    assert len({line.get_color() for line in ax.lines}) == 12


def test_even_attention_is_a_baseline_in_its_results_panel():
    uniform = xr.ones_like(array("layer")) * xr.DataArray([0.1, 0.25], dims="layer")
    metrics = METRICS[["accuracy"]].assign(induction=HEADS, induction_uniform=uniform)
    panels = {ax.get_ylabel(): ax for ax in report.plot_overview(metrics, [FINE]).axes}
    assert "induction uniform" not in panels
    (baseline,) = [line for line in panels["induction"].lines if line.get_linestyle() == "--"]
    assert baseline.get_ydata().tolist() == [0.25] * 3
