import json
import runpy

import jax
import numpy as np
import pytest
import xarray as xr
from support import ROOT, python

import jaxattn
from jaxattn import report
from jaxattn.runs.sources import read_source
from jaxattn.studies import frequencies
from jaxattn.studies.binding_persistence import DirectRead
from jaxattn.studies.findings import Finding
from jaxattn.studies.study import Study


@pytest.mark.parametrize(
    ("measured", "expected", "status"),
    [
        *[(0.96, True, 0), (0.94, True, 1), (float("nan"), True, 1)],
        *[(0.94, False, 0), (0.96, False, 1), (0.94, None, 0), (0.96, None, 0)],
    ],
)
def test_reproduce_exits_with_1_only_on_a_surprise(
    measured, expected, status, monkeypatch, command
):
    def conduct(study):
        study = study.on(Finding.TWO_PLANES)
        study.check("accuracy", measured, ">=", 0.95, {"guessing": 0.1})
        study.report("seed", {"given": study.seed})

    monkeypatch.setattr(frequencies, "conduct", conduct)
    monkeypatch.setattr("jaxattn.studies.study.recorded_sides", lambda _: {"accuracy": expected})
    code, out, _ = command("reproduce", "frequencies", "--seed", "4", "--json")
    checked, reported = json.loads(out)
    holds = measured > 0.95
    assert (code, checked["holds"], checked["expected"]) == (status, holds, expected)
    assert (checked["finding"], checked["control"]) == (Finding.TWO_PLANES.text, {"guessing": 0.1})
    assert (
        checked["verdict"] == reported["verdict"] == ("reproduced" if holds else "not reproduced")
    )
    assert (reported["holds"], reported["measured"]) == (None, {"given": 4})
    printed = command("reproduce", "frequencies")[1]
    assert printed.index(Finding.TWO_PLANES.text) < printed.index("guessing: 0.1")


GOOD = {"measured": 1, "control": {"shuffled": 0}}


@pytest.mark.parametrize(
    ("checks", "verdict"),
    [
        ([GOOD], "reproduced"),
        ([GOOD, GOOD | {"measured": 0, "role": "context"}], "reproduced"),
        ([GOOD, GOOD | {"measured": 0}], "partly"),
        ([GOOD | {"condition": "on shorter inputs"}], "partly"),
        ([GOOD | {"control": {"guessing": 0, "shuffled": 1}}], "partly"),
        ([GOOD | {"control": None}], "partly"),
        ([GOOD | {"control": {"shuffled": 1}}, GOOD | {"measured": 0}], "not reproduced"),
        ([GOOD | {"role": "premise"}, GOOD | {"measured": 0}], "not reproduced"),
        ([GOOD | {"role": "premise", "measured": 0}, GOOD], "untested"),
        ([GOOD | {"role": "context"}], "untested"),
    ],
)
def test_a_verdict_follows_from_the_checks(checks, verdict, tmp_path):
    study = Study("pairs", 0, tmp_path, progress=False).on(Finding.STALLING)
    for check in checks:
        study.check("a claim", comparison=">=", threshold=1, **check)
    assert {claim.verdict for claim in study.conclude()} == {verdict}


def test_the_scoreboard_is_computed_from_the_stored_claims():
    assert python(ROOT / "scripts/tables/claims.py", "--check").returncode == 0
    claims = json.loads((ROOT / "docs/studies/claims.json").read_text())
    assert {claim["finding"] for claim in claims} - {None} == {finding.text for finding in Finding}
    assert all(claim["control"] for claim in claims if claim["holds"] is not None)


def test_a_check_that_changes_sides_between_seeds_is_unsettled():
    script = runpy.run_path(str(ROOT / "scripts/tables/claims.py"))

    def rows(*sides):
        shared = {"study": "pairs", "finding": Finding.STALLING.text, "role": "evidence"}
        shared |= {"control": {"shuffled": 0}, "control_holds": False}
        return [shared | {"claim": str(at), "holds": holds} for at, holds in enumerate(sides)]

    runs = {("pairs", 0): rows(True, True), ("pairs", 1): rows(True, False)}
    assert script["sides"](runs) == {"pairs": {"0": True, "1": None}}
    assert script["verdict_of"](script["claims_by_seed"](runs, Finding.STALLING)) == "unsettled"


@pytest.mark.parametrize(("hops", "moved"), [(1, 1), (2, 0)])
def test_a_direct_read_counts_only_what_the_query_takes_from_the_changed_line(
    hops, moved, unchecked_types
):
    """The model's query reads line 1 itself, or through line 2."""
    task = jaxattn.tasks.Binding(lines=3, depth=1)

    def model(examples, edits=(), last=None):
        stream = jax.nn.one_hot(examples.tokens[..., 1], 10)
        activations = {}
        routes = [[0, 0, 2, 3], [0, 1, 2, 1]] if hops == 2 else [[0, 1, 2, 0]]
        for layer, sources in enumerate(routes):
            for edit in edits:
                stream = edit.apply(stream) if edit.site == f"layer_{layer}.input" else stream
            activations[f"layer_{layer}.input"] = stream
            stream = stream[:, np.array(sources)]
        return jaxattn.Output(stream[:, -1:], activations)

    @jax.jit
    def measure(key):
        return DirectRead().measure(model, task, task.batch(key, 32))

    assert measure(jax.random.key(0))["direct_moved"] == moved


def test_an_unknown_study_gets_the_nearest_name(tmp_path):
    with pytest.raises(jaxattn.InputError, match="Did you mean 'multihop'"):
        jaxattn.reproduce("multi-hop", out=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("is_scrambled", [False, True])
def test_scrambled_heads_do_not_earn_the_verdict_of_the_hand_built_ones(
    is_scrambled, tmp_path, monkeypatch
):
    def scrambled(build):
        draws = np.random.default_rng(0)
        return lambda task: jax.tree.map(
            lambda array: draws.permutation(array.ravel()).reshape(array.shape), build(task)
        )

    if is_scrambled:
        for name in ("index_head", "retrieval_head", "partial_induction_head"):
            monkeypatch.setattr(jaxattn.theory, name, scrambled(getattr(jaxattn.theory, name)))
    study = Study("frequencies", 0, tmp_path, progress=False).on(Finding.PURE_HEADS)
    frequencies.hand_built_heads(study)
    assert (study.conclude()[0].verdict == "reproduced") != is_scrambled


@pytest.mark.slow
@pytest.mark.essential
def test_trained_models_bear_out_that_retrieval_needs_a_slow_plane(tmp_path):
    """The study's own recipe and checks, on its first seed, at the two angles that they compare."""
    changes = {
        f"sweep.{frequencies.ANGLE}": [0, 2],
        "train.group_size": 2,
        "checkpoint.every": 100,
        "evaluate.every": 1000,
        "evaluate.probes": [],
        "evaluate.locate": False,
    }
    study = Study("frequencies", 0, tmp_path, progress=False)
    accuracy = study.train("retrieval", changes, seeds=1).metrics.accuracy

    def claims_at(step):
        fresh = Study("frequencies", 0, tmp_path, progress=False).on(Finding.PLANE_SPEEDS)
        frequencies.retrieval_by_angle(fresh, accuracy.isel(step=step))
        return fresh.conclude()

    still, fast = claims_at(-1)
    assert still.holds and not still.control_holds
    assert fast.holds and not fast.control_holds
    assert still.verdict == "reproduced"

    untrained, _ = claims_at(0)
    assert not untrained.holds
    assert untrained.verdict == "not reproduced"


@pytest.mark.slow
def test_a_study_trains_its_own_seeds_and_draws_their_planes(tmp_path):
    changes = {"train.steps": 40, "evaluate.examples": 64, frequencies.ANGLE: 0}
    changes["evaluate.probes"] = ["plane_scores", "queries_and_keys"]
    run = Study("frequencies", 2, tmp_path, progress=False).train("retrieval", changes, seeds=3)
    assert run.members == [{"seed": 6}, {"seed": 7}, {"seed": 8}]

    metrics = run.metrics.sel(member=0)
    np.testing.assert_allclose(metrics.plane_symbolic, 1, atol=1e-5)  # At angle 0, slots are alike.
    mesh = report.plot_plane_scores(metrics.plane_positional).axes[0].collections[0]
    np.testing.assert_array_equal(mesh.get_array().ravel(), metrics.plane_positional.values.ravel())
    vectors = metrics[["rotated_query", "rotated_key"]].isel(step=-1, example=0)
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
    before = run.params(0)["layer_1"]["mlp_in"]["kernel"]
    after = run.params(1)["layer_1"]["mlp_in"]["kernel"]
    assert np.median(np.abs(after - before)) == pytest.approx(1e-4, rel=0.01)
    first = run.params(0)
    for weights in (first["tokens"]["embedding"], first["layer_1"]["mlp_out"]["kernel"], before):
        assert weights.std() == pytest.approx(0.02, rel=0.03)
    model = read_source("letter-paper").written["model"]
    assert read_source("number-paper").written["model"] == model
    assert len(report.plot_strata(run.metrics, run.phases()[0], "hops").axes[0].lines) == 4


def test_curves_are_medians_over_members():
    values = xr.DataArray([1.0, 2, 9, 4], {"angle": ("member", [0, 0, 0, 1])}, ["member"])
    (line,) = report.plot_curves({"$a": values}, "angle").axes[0].lines
    assert line.get_xydata().tolist() == [[0, 2], [1, 4]]
    (line,) = report.plot_curves({"a": values.where(values != 9)}, "angle").axes[0].lines
    assert line.get_label() == "a (without up to 1 of 3)"
