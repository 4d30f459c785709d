"""Format 1 lacks some results and holds some wrong ones. No other format is treated so."""

import json
import shutil

import numpy as np
import pytest
import recipes
import xarray as xr
from support import digests

import jaxattn
from jaxattn.store import EvaluationSet, Table, migrations

pytestmark = [pytest.mark.essential, pytest.mark.filterwarnings("ignore:.*[Cc]lose cop(y|ies)")]
LEFT_OUT = "recorded of the probe scores is left out"
FEW = {"train.steps": 6, "train.batch": 16, "evaluate.examples": 32, "checkpoint.every": 6}
PADDED = FEW | {
    "model.width": 8,
    "model.heads": 2,
    "model.mlp_width": 0,
    "model.key_gain": 1,
    "task.test_scales": [2, 4],
    "evaluate.probes": ["scores"],
}
PAIRS = FEW | {"sweep": None, "train.optimizer": "muon", "train.learning_rate": 0.01}


def test_a_timeline_that_ends_in_a_false_phase_is_judged_again(copy_of):
    folder = copy_of("first") / "coarse"
    before = digests(folder)
    assert json.loads((folder / "phases" / "0.json").read_text())["outcome"] == "chance"
    run = jaxattn.open_run(folder)
    assert run.metrics.accuracy.sel(member=0, step=200) > 0.9
    assert run.phases(locate=False)[0].outcome != "chance"
    assert digests(folder) == before


def test_the_worst_level_decides_and_scores_of_padding_are_left_out(copy_of):
    run = jaxattn.open_run(copy_of("first") / "padded")
    with pytest.warns(UserWarning, match=LEFT_OUT):
        metrics = run.metrics
    assert not {"positional", "symbolic", "entropy", "swappable_attention"} & set(metrics)
    assert "hard_accuracy_by_scale" in metrics
    with pytest.warns(UserWarning, match=LEFT_OUT):
        (timeline,) = run.phases(locate=False)
    assert timeline.rules.by == "scale"


def test_only_rows_of_format_1_gain_the_accuracy_on_hard_examples():
    # The heuristic gets the first example right, so the other three are hard.
    examples = EvaluationSet(
        text=list("abcd"),
        chance=0.5,
        tokens=np.zeros((4, 1), int),
        answer=np.ones((4, 1), int),
        mask=np.ones((4, 1), bool),
        strata={"depth": np.array([1, 1, 2, 2])},
        heuristics={"guess": np.array([[1], [0], [0], [0]])},
    )
    by_depth = [("depth", [1, 2])]
    values = {
        "correct": np.array([[[True, False, True, False]]]),
        "accuracy": np.array([[0.5]]),
        "accuracy_by_depth": np.array([[[0.5, 0.5]]]),
    }
    old = Table(np.array([0]), values, {"accuracy_by_depth": by_depth})
    later = {"token_accuracy": np.array([[0.25]]), "hard_accuracy_by_depth": np.ones((1, 1, 2))}
    new = Table(np.array([1]), values | later, old.axes)
    settings = {"evaluate": {"probes": []}}

    upgraded = migrations.upgraded_evaluations(Table.join([old, new]), settings, examples).values
    assert upgraded["hard_accuracy_by_depth"][:, 0].tolist() == [[0, 0.5], [1, 1]]
    assert upgraded["token_accuracy"][:, 0].tolist() == [0.5, 0.25]


def test_format_2_is_served_as_it_was_stored_whichever_version_stored_it(copy_of):
    folder = copy_of("second") / "table"
    manifest = json.loads((folder / "run.json").read_text())
    manifest["environments"][0]["jaxattn"] = "0.1.9"
    (folder / "run.json").write_text(json.dumps(manifest))
    record = folder / "groups" / "0" / "0000013-0000024" / "record.npz"
    with np.load(record) as stored:
        arrays = dict(stored)
    names = list(json.loads(arrays["index"].tobytes())["evaluations"])
    arrays[f"evaluations.{names.index('hard_accuracy_by_length')}"][-1] = 0.125
    np.savez(record, **arrays)

    run = jaxattn.open_run(folder)
    assert (run.metrics.hard_accuracy_by_length.sel(step=24) == 0.125).all()
    (stored,) = recipes.recorded("second", "runs")["table"]["phases"]
    assert run.phases()[0].model_dump(mode="json")["phases"] == stored["phases"]


@pytest.mark.slow
def test_a_padded_run_resumes_and_only_its_new_steps_have_scores(copy_of):
    folder = copy_of("first") / "padded"
    shutil.rmtree(folder / "groups" / "0" / "0000001-0000006")
    with pytest.warns(UserWarning, match=LEFT_OUT):
        run = jaxattn.train("copy", PADDED, folder, progress=False)
        positional = run.metrics.positional
    assert positional.sel(step=0).isnull().all()
    assert positional.sel(step=slice(1, None)).notnull().all()
    assert run.phases()[0].rules.by == "scale"


@pytest.mark.slow
def test_a_pair_block_that_never_had_muon_says_so_and_resumes_without_it(copy_of):
    run = jaxattn.open_run(copy_of("first") / "pairs_muon")
    with pytest.warns(UserWarning, match="AdamW where Muon was asked for"):
        assert "loss" in run.metrics
    log = run.training_log
    shutil.rmtree(run.path / "groups" / "0" / "0000001-0000006")
    with pytest.raises(jaxattn.InputError, match="orthogonalise was False"):
        jaxattn.train("pairs", PAIRS, run.path, progress=False)
    changes = PAIRS | {"train.optimizer.orthogonalise": False}
    resumed = jaxattn.train("pairs", changes, run.path, progress=False)
    xr.testing.assert_allclose(resumed.training_log, log, rtol=1e-3)


@pytest.mark.slow
def test_a_short_fork_resumes_once_it_names_the_schedule_and_lengths_that_it_had(copy_of):
    folder = copy_of("first")
    log = jaxattn.open_run(folder / "short_fork").training_log
    shutil.rmtree(folder / "short_fork" / "groups" / "0" / "0000101-0000110")
    changes = {
        "train.steps": 110,
        "task.extra_tokens": 4,
        "train.decay_steps": 110,
        "trained_lengths": None,
    }
    parent = jaxattn.open_run(folder / "coarse")
    fork = parent.fork(100, changes, out=folder / "short_fork", progress=False)
    xr.testing.assert_allclose(fork.training_log, log, rtol=1e-3)
