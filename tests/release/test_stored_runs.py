"""What each release stored opens, whole. These tests are not to be relaxed."""

import shutil
import warnings

import first_lab  # noqa: F401 (a stored run names its classes)
import numpy as np
import offered
import optax
import pytest
import xarray as xr
from offered import breaks, recorded
from support import digests

import jaxattn

# The tests compile otherwise than the release did, so recomputed bits may or may not be the same.
pytestmark = pytest.mark.filterwarnings("ignore:jaxattn 0.[12].0 trained this run")
NAMES = ["sparse", "fork", pytest.param("own_code", marks=pytest.mark.slow)]
ROUNDING = 1e-3


@pytest.mark.filterwarnings("ignore:The stored timelines", "ignore:The probe scores has examples")
@pytest.mark.parametrize("name", NAMES)
def test_a_run_opens_and_replays_and_is_left_as_it_was(name, stored):
    before, expected = digests(stored), recorded("runs")[name]
    run = jaxattn.open_run(stored / name)
    timelines = [timeline.model_dump(mode="json") for timeline in run.phases()]
    assert (run.members, breaks(expected["phases"], timelines)) == (expected["members"], [])
    assert breaks(expected["stored"], offered.course(run, [run.steps[0], 11, 24]), ROUNDING) == []
    replayed = run.replay(["accuracy", *run.settings["evaluate"]["probes"]])
    for measure, values in run.metrics.items():
        np.testing.assert_allclose(replayed[measure], values, atol=5 * ROUNDING)
    assert digests(stored) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_run_resumes_extends_and_forks(name, stored):
    expected = recorded("runs")[name]
    child = jaxattn.open_run(stored / name).fork(
        15, {"train.learning_rate": 1e-2}, out=stored / "child", progress=False
    )
    assert breaks(expected["forked"], offered.course(child, [24]), ROUNDING) == []

    shutil.rmtree(stored / name / "groups" / "0" / "0000013-0000024")  # As a kill leaves it.
    before = digests(stored / name / "groups")
    resumed = offered.repeat(name, stored, offered.STORED_STEPS)
    steps = [resumed.steps[0], 11, 24]
    assert breaks(expected["stored"], offered.course(resumed, steps), ROUNDING) == []
    longer = offered.repeat(name, stored, offered.LONGER)
    assert breaks(expected["extended"], offered.course(longer, [offered.LONGER]), ROUNDING) == []
    assert before.items() <= digests(stored / name / "groups").items()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The probe scores has examples")
@pytest.mark.parametrize("name", ["sparse", "pruned"])
def test_a_run_of_the_second_release_opens_and_forks(name, tmp_path):
    folder = shutil.copytree(offered.HERE / "second" / "stored" / name, tmp_path / name)
    run, expected = jaxattn.open_run(folder), recorded("runs", "second")[name]
    assert breaks(expected["phases"], [one.model_dump(mode="json") for one in run.phases()]) == []
    for step in (0, 11, 24):  # Another processor may not repeat the bits of those not stored.
        weights = offered.summary(run.params(step, 0, exact=False))
        assert breaks(expected["stored"][f"step {step}"], weights, ROUNDING) == []
    changes = {"train.learning_rate": 1e-2}
    child = run.fork(15, changes, out=tmp_path / "child", exact=False, progress=False)
    assert breaks(expected["forked"], offered.course(child, [24]), ROUNDING) == []


def nudge_updates(monkeypatch, factor):
    apply = optax.apply_updates
    monkeypatch.setattr(optax, "apply_updates", lambda p, u: apply(p, optax.tree.scale(factor, u)))


@pytest.mark.slow
def test_when_the_last_bits_move_steps_are_close_copies_with_a_warning(stored, monkeypatch):
    nudge_updates(monkeypatch, 1.00001)
    run, expected = jaxattn.open_run(stored / "sparse"), recorded("runs")["sparse"]
    with pytest.warns(UserWarning, match="close copies"):
        assert breaks(expected["stored"], offered.course(run, [0, 11, 24]), ROUNDING) == []
    with pytest.warns(UserWarning, match="close copies"):
        child = run.fork(15, {"train.learning_rate": 1e-2}, out=stored / "child", progress=False)
    assert breaks(expected["forked"], offered.course(child, [24]), ROUNDING) == []
    with warnings.catch_warnings(action="error"):
        run.params(3, 0)  # It was kept with `store`.

    shutil.rmtree(stored / "sparse" / "groups" / "0" / "0000001-0000012")
    with pytest.warns(UserWarning, match="close copies"):
        offered.repeat("sparse", stored, offered.STORED_STEPS)


def test_more_than_the_last_bits_is_still_an_error(stored, monkeypatch):
    loss = jaxattn.Task.loss
    monkeypatch.setattr(jaxattn.Task, "loss", lambda *arguments: 2 * loss(*arguments))
    with pytest.raises(jaxattn.MismatchError):
        jaxattn.open_run(stored / "sparse").params(11, 0)


@pytest.mark.slow
def test_another_optimiser_gives_no_close_copy(stored, monkeypatch):
    nudge_updates(monkeypatch, -1)
    with pytest.raises(jaxattn.MismatchError):
        jaxattn.open_run(stored / "sparse").params(13, 0)


@pytest.mark.slow
def test_a_scores_folder_gives_its_report_and_the_same_scores(stored, monkeypatch):
    monkeypatch.chdir(stored)
    old = xr.load_dataset("scores/scores.nc", engine="h5netcdf")
    assert offered.command("report", "scores").startswith("Report:")
    assert '"attention"' in (stored / "scores" / "report.html").read_text()
    for out in ("scores", None):  # Resumed, and afresh.
        new = jaxattn.score("model", offered.TEXT, bos=True, out=out, progress=False)
        xr.testing.assert_allclose(new[list(old)], old, atol=ROUNDING)


def test_results_that_were_wrong_are_served_with_a_warning(stored):
    with pytest.warns(UserWarning, match="scores from the padding"):
        assert "positional" in jaxattn.open_run(stored / "padded").metrics
    with pytest.warns(UserWarning, match="AdamW where Muon was asked for"):
        assert jaxattn.open_run(stored / "pairs_muon").phases()
    with pytest.warns(UserWarning, match="end in a phase whose rule fails"):
        assert jaxattn.open_run(stored / "coarse").phases()[0].outcome == "chance"


@pytest.mark.slow
def test_runs_that_trained_wrongly_go_on_as_they_began(stored):
    pairs = jaxattn.open_run(stored / "pairs_muon")
    steps = [pairs.params(step)["value"] for step in (0, 5, 6)]
    assert np.abs(steps[2] - steps[1]).max() < np.abs(steps[1] - steps[0]).max()
    settings, changes = offered.CORRECTED["pairs_muon"]
    with pytest.raises(jaxattn.InputError, match="orthogonalise was False"):
        jaxattn.train(settings, changes, pairs.path, progress=False)

    with pytest.warns(UserWarning, match="AdamW where Muon was asked for"):
        pairs.fork(5, out=stored / "pairs_fork", progress=False)

    coarse = jaxattn.train(*offered.CORRECTED["coarse"], stored / "coarse", progress=False)
    assert coarse.phases()[0].outcome != "chance"

    log = jaxattn.open_run(stored / "short_fork").training_log
    shutil.rmtree(stored / "short_fork" / "groups" / "0" / "0000101-0000110")
    with pytest.warns(UserWarning, match="begun without its parent's trained_lengths and train"):
        fork = coarse.fork(100, offered.SHORT_FORK, out=stored / "short_fork", progress=False)
    xr.testing.assert_allclose(fork.training_log, log, rtol=ROUNDING)
