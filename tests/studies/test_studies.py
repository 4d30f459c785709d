import json
import sys

import numpy as np
import pytest
import xarray as xr

import jaxattn
from jaxattn import report
from jaxattn.api.sources import read_source
from jaxattn.cli import main
from jaxattn.studies import frequencies
from jaxattn.studies.claims import Study


@pytest.mark.parametrize(("measured", "status"), [(0.96, 0), (0.94, 1), (float("nan"), 1)])
def test_reproduce_exits_with_1_unless_every_claim_holds(
    measured, status, tmp_path, monkeypatch, capsys
):
    def conduct(study):
        study.check("accuracy", measured, ">=", 0.95)
        study.report("seed", {"given": study.seed})

    monkeypatch.setattr(frequencies, "conduct", conduct)
    arguments = ["reproduce", "frequencies", "--seed", "4", "--out", str(tmp_path), "--json"]
    monkeypatch.setattr(sys, "argv", ["jaxattn", *arguments])
    with pytest.raises(SystemExit) as ended:
        main()
    checked, reported = json.loads(capsys.readouterr().out)
    assert (ended.value.code, checked["holds"], checked["threshold"]) == (status, not status, 0.95)
    assert (reported["holds"], reported["measured"]) == (None, {"given": 4})


def test_an_unknown_study_gets_the_nearest_name(tmp_path):
    with pytest.raises(jaxattn.InputError, match="Did you mean 'multihop'"):
        jaxattn.reproduce("multi-hop", out=tmp_path)


@pytest.mark.slow
def test_the_hand_built_heads_are_pure(tmp_path):
    study = Study("frequencies", 0, tmp_path, progress=False)
    frequencies.hand_built_heads(study)
    assert [claim.holds for claim in study.claims] == [True] * 7


@pytest.mark.slow
def test_a_study_trains_its_own_seeds_and_draws_their_planes(tmp_path):
    changes = {"train.steps": 40, "evaluate.examples": 64, frequencies.ANGLE: 0}
    changes["evaluate.probes"] = ["plane_scores", "queries_and_keys"]
    run = Study("frequencies", 2, tmp_path, progress=False).train("retrieval", changes, seeds=3)
    assert run.members == [{"seed": 6}, {"seed": 7}, {"seed": 8}]

    own = run.metrics.sel(member=0)
    np.testing.assert_allclose(own.plane_symbolic, 1, atol=1e-5)  # At angle 0, slots are alike.
    mesh = report.plot_plane_scores(own.plane_positional).axes[0].collections[0]
    np.testing.assert_array_equal(mesh.get_array().ravel(), own.plane_positional.values.ravel())
    vectors = own[["rotated_query", "rotated_key"]].isel(step=-1, example=0)
    dots = report.plot_queries_and_keys(vectors, 3).axes[0].collections[0].get_offsets()
    keys = run.model(40, 0)(run.examples.tokens[0]).activations["layer_0.rotated_key"]
    np.testing.assert_allclose(dots, keys[:-1, 0], atol=1e-4)


@pytest.mark.slow
def test_the_papers_gpt_j_takes_steps_with_dropout(tmp_path):
    # Two layers of the twelve: each costs seconds to compile.
    changes = {"model.layers": 2, "train.steps": 3, "train.batch": 4, "train.warmup_steps": 0}
    changes |= {"evaluate.examples": 16, "evaluate.probes": []}
    run = jaxattn.train("letter-paper", changes, tmp_path, progress=False)
    assert np.isfinite(run.training_log.train_loss[0, 1:]).all()
    before, after = (run.params(step)["layer_1"]["mlp_in"]["kernel"] for step in (0, 1))
    assert np.median(np.abs(after - before)) == pytest.approx(1e-4, rel=0.01)
    assert (
        read_source("number-paper").written["model"] == read_source("letter-paper").written["model"]
    )
    assert len(report.plot_strata(run.metrics, run.phases()[0], "hops").axes[0].lines) == 4


def test_curves_are_medians_over_members():
    values = xr.DataArray([1.0, 2, 9, 4], {"angle": ("member", [0, 0, 0, 1])}, ["member"])
    (line,) = report.plot_curves({"$a": values}, "angle").axes[0].lines
    assert line.get_xydata().tolist() == [[0, 2], [1, 4]]
    (line,) = report.plot_curves({"a": values.where(values != 9)}, "angle").axes[0].lines
    assert line.get_label() == "a (without up to 1 of 3)"
