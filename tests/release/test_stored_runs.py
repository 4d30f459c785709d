"""What each release stored opens whole, replays, resumes and forks. Do not relax these tests."""

import shutil

import first_lab  # noqa: F401 (a stored run names its classes)
import numpy as np
import optax
import pytest
import recipes
import xarray as xr
from support import digests

import jaxattn

# The tests compile otherwise than the release did, so recomputed bits may or may not be the same.
pytestmark = [pytest.mark.essential, pytest.mark.filterwarnings("ignore:.*[Cc]lose cop(y|ies)")]
ROUNDING = 1e-3
STORED = [
    ("first", "sparse"),
    ("first", "fork"),
    ("first", "own_code"),
    ("second", "sparse"),
    ("second", "fork"),
    ("second", "own_code"),
    ("second", "pruned"),
    ("second", "table"),
    ("second", "steered"),
    ("third", "arms"),
    ("third", "sets"),
    ("third", "table"),
]
QUICK = [("first", "sparse"), ("second", "table")]
MOSTLY_SLOW = [
    pytest.param(*case, marks=[] if case in QUICK else [pytest.mark.slow]) for case in STORED
]


def assert_close(found, expected, tolerance=ROUNDING, path=""):
    """Compare nested dicts of numbers."""
    if not isinstance(expected, dict):
        np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=path)
        return
    assert found.keys() == expected.keys(), path
    for key in expected:
        assert_close(found[key], expected[key], tolerance, f"{path}/{key}")


def assert_metrics_replay(run):
    replayed = run.replay(["accuracy", *run.settings["evaluate"]["probes"]])
    for name, recorded in run.metrics.items():
        if name.endswith("_by_set"):
            continue
        np.testing.assert_allclose(replayed[name], recorded, atol=5 * ROUNDING, err_msg=name)


@pytest.mark.filterwarnings("ignore:The probe scores has examples")
@pytest.mark.parametrize(("release", "name"), MOSTLY_SLOW)
def test_a_run_opens_whole_and_replays_and_is_left_as_it_was(release, name, copy_of):
    folder = copy_of(release)
    before = digests(folder)
    expected = recipes.recorded(release, "runs")[name]
    run = jaxattn.open_run(folder / name)

    assert run.members == expected["members"]
    assert_close(recipes.course(run, [run.steps[0], 11, 24]), expected["stored"])
    for timeline, recorded in zip(run.phases(), expected["phases"], strict=True):
        assert timeline.finished
        assert timeline.phases[0].start == recorded["phases"][0]["start"]
        assert timeline.phases[-1].end == recipes.STORED_STEPS + 1
    assert {"loss", "token_accuracy", "positional", "symbolic"} <= set(run.metrics)
    assert_metrics_replay(run)
    assert digests(folder) == before


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), STORED)
def test_a_run_forks_resumes_and_extends(release, name, copy_of):
    folder = copy_of(release)
    expected = recipes.recorded(release, "runs")[name]
    run = jaxattn.open_run(folder / name)
    examples = list(run.examples)

    child = recipes.fork(run, folder / "child")
    assert_close(recipes.course(child, [24]), expected["forked"])
    assert list(child.examples) == examples

    recipes.write_data_files(folder)
    blocks = folder / name / "groups" / "0"
    shutil.rmtree(max(blocks.iterdir()))  # As a kill leaves it.
    before = digests(blocks)
    resumed = recipes.repeat(name, folder, recipes.STORED_STEPS)
    assert_close(recipes.course(resumed, [resumed.steps[0], 11, 24]), expected["stored"])

    longer = recipes.repeat(name, folder, recipes.LONGER)
    assert_close(recipes.course(longer, [recipes.LONGER]), expected["extended"])
    assert list(longer.examples) == examples
    first_steps = [timeline.first_step for timeline in longer.phases()]
    for member, first in enumerate(first_steps):
        # A member is not evaluated at a step at which only another one begins.
        own = longer.metrics.token_accuracy.sel(member=member)
        assert own.drop_sel(step=list(set(first_steps) - {first})).notnull().all()
    assert before.items() <= digests(blocks).items()


@pytest.mark.slow
def test_a_run_keeps_its_results_on_a_further_set(copy_of):
    run = jaxattn.open_run(copy_of("third") / "sets")
    longer = run.replay("accuracy", overrides={"task.lines": 6})
    for name in ("loss", "accuracy", "hard_accuracy"):
        recorded = run.metrics[f"{name}_by_set"]
        assert_close(longer[name], recorded.sel(set="longer"), path=name)
        assert_close(run.metrics[name], recorded.sel(set="held_out"), path=name)


# A stored run holds no batches, so it can go on only if its seeds draw what they drew.
@pytest.mark.slow
@pytest.mark.parametrize("task", recipes.TASKS)
def test_a_key_keeps_its_examples(task):
    earliest = recipes.recorded("third", "batches") | recipes.recorded("second", "batches")
    assert recipes.batches(task) == earliest[task]


@pytest.mark.slow
@pytest.mark.parametrize("model", recipes.MODELS)
def test_a_key_keeps_its_initial_weights(model):
    expected = recipes.recorded("second", "weights")[model]
    assert_close(recipes.initial_weights(model), expected, tolerance=1e-4)


def scale_updates(monkeypatch, factor):
    apply = optax.apply_updates
    monkeypatch.setattr(optax, "apply_updates", lambda p, u: apply(p, optax.tree.scale(factor, u)))


@pytest.mark.slow
def test_a_run_goes_on_when_a_later_release_rounds_otherwise(copy_of, monkeypatch):
    folder = copy_of("first")
    expected = recipes.recorded("first", "runs")["sparse"]
    scale_updates(monkeypatch, 1.00001)
    run = jaxattn.open_run(folder / "sparse")
    assert_close(recipes.course(run, [0, 11, 24]), expected["stored"])
    child = recipes.fork(run, folder / "child")
    assert_close(recipes.course(child, [24]), expected["forked"])

    shutil.rmtree(folder / "sparse" / "groups" / "0" / "0000001-0000012")
    mended = recipes.repeat("sparse", folder, recipes.STORED_STEPS)
    assert_close(recipes.course(mended, [0, 11, 24]), expected["stored"])


def test_another_loss_gives_no_close_copy(copy_of, monkeypatch):
    loss = jaxattn.Task.loss
    monkeypatch.setattr(jaxattn.Task, "loss", lambda *arguments: 2 * loss(*arguments))
    with pytest.raises(jaxattn.MismatchError):
        jaxattn.open_run(copy_of("first") / "sparse").params(11, 0)


@pytest.mark.slow
def test_another_optimiser_gives_no_close_copy(copy_of, monkeypatch):
    scale_updates(monkeypatch, -1)
    with pytest.raises(jaxattn.MismatchError):
        jaxattn.open_run(copy_of("first") / "sparse").params(13, 0)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["first", "second"])
def test_a_scores_folder_resumes_with_the_same_scores_and_gives_its_report(
    release, copy_of, command
):
    folder = copy_of(release)
    old = xr.load_dataset("scores/scores.nc", engine="h5netcdf")
    for out in ("scores", None):  # Resumed, and afresh.
        new = jaxattn.score("model", old.text.item(), bos=True, out=out, progress=False)
        for name in ("positional", "symbolic", "attention"):
            np.testing.assert_allclose(new[name], old[name], atol=ROUNDING)
    assert command("report", "scores")[0] == 0
    assert '"attention"' in (folder / "scores" / "report.html").read_text()
