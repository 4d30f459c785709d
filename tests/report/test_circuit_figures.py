"""Figures of circuits and doses draw the numbers that they are given."""

import numpy as np
import pytest
import xarray as xr

from jaxattn import InputError, Phase, Timeline, report
from jaxattn.report.page import causes
from jaxattn.studies.circuits import appearances

SOURCES = ["embedding", "L0H0"]
TARGETS = ["L0H0.key", "L0H0.value", "readout"]
EFFECTS = xr.DataArray(
    [[0.1, 4, -2], [np.nan, np.nan, 3]], {"source": SOURCES, "target": TARGETS}, name="edge_effect"
)


def arrows(figure):
    drawn = (text.arrow_patch for text in figure.axes[0].texts if hasattr(text, "arrow_patch"))
    return [(round(arrow.get_linewidth(), 2), arrow.get_linestyle()) for arrow in drawn]


def test_a_circuit_has_an_arrow_for_each_of_its_edges():
    edges = EFFECTS.to_dataset()
    assert arrows(report.plot_circuit(edges, most=3)) == [(3.9, "-"), (3.02, "-"), (2.15, "--")]
    assert arrows(report.plot_circuit(edges.assign(in_circuit=EFFECTS == 3))) == [(3.9, "-")]
    with pytest.raises(InputError, match="edges"):
        report.plot_circuit(edges.rename(edge_effect="other"))


@pytest.mark.parametrize(
    ("size", "faithfulness", "tested", "words"),
    [
        (1, 0.87, 64, "other examples than those that chose them, its 1 of 4 edges keep 0.87"),
        (1, np.nan, 0, "untested"),
        (0, np.nan, 64, "no circuit"),
    ],
)
def test_the_page_says_what_a_circuit_was_tested_on(size, faithfulness, tested, words):
    results = EFFECTS.to_dataset().assign(
        in_circuit=(EFFECTS == 3) * size,
        edge_gap=5.0,
        circuit_faithfulness=faithfulness,
        random_faithfulness=0.1,
        circuit_examples=tested,
    )
    (verdict,) = causes.recorded(results.expand_dims(step=[0]), [0], 1)["circuit"]["verdicts"]
    assert words in verdict and "nan" not in verdict
    assert len(arrows(report.plot_circuit(results))) == size


def test_a_map_is_drawn_from_results_that_hold_its_baseline_too():
    results = xr.Dataset({"effect": EFFECTS, "effect_untrained": EFFECTS.mean("target")})
    np.testing.assert_array_equal(report.plot_map(results).axes[0].images[0].get_array(), EFFECTS)


def test_the_strongest_edges_get_a_line_each():
    growth = xr.DataArray([0, 0.5, 1], {"step": [0, 10, 20]})
    results = xr.Dataset({"edge_effect": growth * EFFECTS, "edge_gap": 5 * growth})
    phases = [Phase(name="chance", start=0, end=21)]
    timeline = Timeline(member=0, settings={}, outcome="chance", phases=phases, last_step=20)
    (ax,) = report.plot_edges(results.expand_dims(member=[0]), timeline, most=2).axes
    assert {line.get_label(): list(line.get_ydata()) for line in ax.lines} == {
        "embedding → L0H0.value": [0, 2, 4],
        "L0H0 → readout": [0, 1.5, 3],
        "the whole input": [0, 2.5, 5],
    }


def test_an_edge_appears_when_it_last_rises_above_a_share_of_its_final_effect():
    steps = {"step": [0, 10, 20, 30]}
    effects = xr.DataArray([[0, 5, 0.5, 10], [-3, -4, -5, -9]], steps, ["edge", "step"])
    assert appearances(effects).values.tolist() == [30, 0]


def test_doses_have_a_line_of_mean_delays_for_each_arm():
    turns = {(1, 0): [90, 80, None], (1, 4): [10, 30, 20], (2, 4): [None, None, 70]}
    timelines = [
        Timeline(
            member=0,
            settings={"offset": offset, "dose": dose, "seed": seed},
            outcome="chance" if step is None else "systematic",
            transition_step=step,
            last_step=100,
            finished=True,
        )
        for (offset, dose), steps in turns.items()
        for seed, step in enumerate(steps)
    ]
    (ax,) = report.plot_doses(timelines, "dose").axes
    lines = {line.get_label(): list(line.get_ydata()) for line in ax.lines}
    assert lines["offset 1"] == [0, -70] and lines["offset 2"] == [0]  # Never counts as 100.
    with pytest.raises(InputError, match="swept number"):
        report.plot_doses(timelines, "strength")
