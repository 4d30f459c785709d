"""The report page, read as data, and the static figures' common form."""

import inspect
import time

import numpy as np
import pytest
from pages import data_of, trajectory, troubled_page
from support import python, start, train

import jaxattn
from jaxattn import InputError, Phase, Timeline, report
from jaxattn.analysis.accounts.headline import as_text, headline


@pytest.fixture(scope="module")
def page(run, tmp_path_factory):
    return report.write_report(run, tmp_path_factory.mktemp("page") / "report.html")


def test_the_page_holds_the_runs_own_figures(run, page):
    member = data_of(page)["members"][1]
    timeline = run.phases()[1]
    boundaries = {phase.start for phase in timeline.phases}
    assert member["transition"] == timeline.transition_step
    assert boundaries - set(run.metrics.step.values)
    assert member["steps"] == sorted({*run.metrics.step.values.tolist(), *boundaries})
    replayed = run.replay(["accuracy", "scores"], member["steps"], [1]).sel(member=1)
    np.testing.assert_allclose(dict(member["curves"])["accuracy"], replayed.accuracy, atol=6e-4)
    for name in ("symbolic", "positional_shuffled"):
        np.testing.assert_allclose(member[name], replayed[name][:, 0], atol=6e-4)
    rates = dict(dict(member["results"])["learning_rate"])["learning rate"]
    assert rates[-1] == pytest.approx(1e-2)
    assert member["changed"] == {"model.position.base": "100.0"}

    detail = member["detail"]
    step = detail["steps"][-2]
    assert boundaries <= set(detail["steps"]) and len(detail["examples"]) > 2
    for example in detail["examples"]:
        index = list(run.examples).index(example["text"])
        assert (run.examples.answer[index] == 9) == ("shortcut solves" in example["name"])
        logits, activations = run.model(step, 1)(run.examples.tokens[index])
        np.testing.assert_allclose(
            example["attention"][-2], activations["layer_0.pattern"], atol=6e-4
        )
        assert example["answers"][-2].startswith(f"{logits[-1].argmax()} (")
    planes = run.replay({"name": "plane_scores", "examples": 32}, [step], [1]).squeeze()
    np.testing.assert_allclose(detail["planes"]["symbolic"][-2], planes.plane_symbolic, atol=6e-4)


def member(place, *phases, settings=None, **fields):
    spans = [Phase(name=name, start=at, end=900, heuristic=cut) for name, at, cut in phases]
    known = {"outcome": spans[-1].name, "last_step": 2000, "finished": True, "located": True}
    settings = settings or {"rate": place}
    return Timeline(member=place, settings=settings, phases=spans, **known | fields)


def test_the_headline_says_what_became_of_each_member_and_ranks_no_single_seeds():
    guessing = ("chance", 0, None)
    shortcut = ("heuristic", 5, "first")
    members = [
        member(0, guessing, shortcut),
        member(1, guessing, shortcut, ("systematic", 1200, None), transition_step=1200),
        member(2, guessing, ("systematic", 70, None), transition_step=70, located=False),
        member(3, guessing, diverged_step=9),
        member(4, guessing, finished=False),
    ]
    members[1].phases[-1] = members[1].phases[-1].model_copy(update={"start_interval": (60, 1300)})
    assert as_text(headline(members, {"first": "giving the first digit"})) == (
        "Member 1 (rate 1) learnt the rule at step 1,200 (60 to 1,300) and member 2 (rate 2) by "
        "step 70. In brackets is the 95% interval over the evaluation examples. Each member is one "
        "seed, so their order may be chance. Member 0 (rate 0) had not learnt the rule by step "
        "2,000. Member 3 (rate 3) diverged. Member 4 (rate 4) has not learnt the rule so far. 2 of "
        "them took a shortcut for a time: giving the first digit."
    )


def test_over_seeds_the_headline_leads_with_a_median_that_counts_those_that_never_learnt():
    seeds = [
        member(seed, ("systematic", step, None), settings={"seed": seed}, transition_step=step)
        for seed, step in enumerate([500, 100, 400, 200, 300])
    ]
    seeds.append(member(5, ("chance", 0, None), settings={"seed": 5}))
    assert as_text(headline(seeds)).startswith(
        "5 of 6 seeds learnt the rule, at a median step of 350 (97% interval 100 or more). "
    )


@pytest.mark.slow
def test_a_pruned_fork_stands_beside_its_parent_with_circuits_and_shortcuts(run, tmp_path, command):
    fork = run.fork(20, {"train.steps": 60}, members=[2], out=tmp_path / "fork", progress=False)
    fork.prune(25)
    status, out, _ = command(
        "report", fork.path, run.path, "--members", "0,2", "--circuits", "--shortcuts"
    )
    data = data_of(fork.path / "comparison.html")
    assert status == 0 and "comparison.html" in out and data["opening"] == [3, 0]
    child, _, left_out, parent = data["members"]
    assert child["label"].startswith("fork 0: fork of member 2") and "steps" not in left_out
    assert fork.stored_steps(0) == [20, 25, 50, 60]
    assert child["detail"]["steps"] == child["circuit"]["steps"] == fork.stored_steps(0)
    assert len(parent["shortcuts"]) == len(run.shortcuts([2]))

    probe = {"name": "circuit", "counterfactual": "other_example", "examples": 128}
    found = run.replay(probe, [300], [2]).squeeze(["member", "step"])
    expected = found.edge_effect.where(found.in_circuit == 1).to_series().dropna().to_dict()
    drawn = {(source, target): effect for source, target, effect in parent["circuit"]["edges"][-1]}
    assert drawn and drawn == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_a_watched_page_follows_training_and_ends_with_it(tmp_path):
    folder = tmp_path / "run"
    page = folder / "report.html"
    with start("-m", "jaxattn", "report", folder, "--watch") as watcher:
        try:
            train(folder, shard="0/2")
            deadline = time.monotonic() + 120
            while not (page.exists() and data_of(page)["members"][0]["last"] == 300):
                assert time.monotonic() < deadline and watcher.poll() is None
                time.sleep(0.2)
            assert data_of(page)["refresh"]
            assert data_of(page)["members"][2]["outcome"] == "not begun"
            train(folder, shard="1/2")
            assert watcher.wait(120) == 0
        finally:
            watcher.kill()
    assert data_of(page)["refresh"] is None and data_of(page)["members"][2]["last"] == 300


@pytest.mark.slow
def test_an_encoders_example_keeps_the_keys_after_its_answer(tmp_path):
    tokens = np.random.default_rng(0).integers(0, 5, (200, 6))
    mask = np.broadcast_to(np.arange(4) == 0, (200, 4))
    task = jaxattn.tasks.Dataset(tokens=tokens, answer=tokens[:, -1:].repeat(4, 1), mask=mask)
    settings = {"task": task, "model": {"layers": 1, "causal": False}, "train": {"steps": 2}}
    run = jaxattn.train(settings, {"evaluate.probes": []}, tmp_path / "run", progress=False)
    (member,) = data_of(report.write_report(run, tmp_path / "a.html"))["members"]
    example = member["detail"]["examples"][0]
    assert (len(example["tokens"]), example["row"]) == (6, 2)
    np.testing.assert_allclose(np.sum(example["attention"], axis=-1), 1, atol=4e-3)


@pytest.mark.slow
def test_troubled_members_are_shown_as_they_are(tmp_path):
    troubled = troubled_page(tmp_path)
    sound, diverged, half, waiting = data_of(troubled)["members"]
    assert diverged["outcome"].startswith("diverged") and diverged["steps"] == [0]
    assert half["outcome"].endswith(f"stopped at step {half['last']}") and half["steps"][-1] <= 250
    assert (waiting["outcome"], waiting["phases"]) == ("not begun", [])
    assert all(step % 25 == 0 for step in sound["detail"]["steps"])
    assert "<img src=x" not in troubled.read_text() and "<i>run" not in troubled.read_text()


@pytest.mark.slow
def test_without_trust_the_page_says_what_is_missing(run, tmp_path):
    command = "-m", "jaxattn", "report", run.path, "--out", tmp_path / "a.html", "--members", "1"
    done = python(*command)
    assert done.returncode == 0 and "--trust-code" in (tmp_path / "a.html").read_text()
    members = data_of(tmp_path / "a.html")["members"]
    assert ["curves" in member for member in members] == [False, True, False]
    assert "detail" not in members[1]


def test_a_long_trajectory_of_a_large_model_stays_small(tmp_path):
    path = report.write_report(trajectory(150, 32, 32, 16, 140), tmp_path / "large.html")
    steps = data_of(path)["members"][0]["detail"]["steps"]
    assert path.stat().st_size < 15e6 and (steps[0], steps[-1]) == (0, 149_000)


def test_selected_scores_keep_their_labels(tmp_path):
    scores = trajectory().assign_coords(layer=range(8), head=range(2)).assign_attrs(prompt_count=7)
    chosen = scores.sel(layer=[1, 3], head=[1], step=2000)
    (member,) = data_of(report.write_report(chosen, tmp_path / "a.html"))["members"]
    assert member["headAxes"] == member["detail"]["headAxes"] == [[1, 3], [1]]
    assert (member["steps"], member["detail"]["basis"]) == ([2000], "7 prompts")
    np.testing.assert_allclose(member["symbolic"], scores.symbolic[0, 2:, [1, 3], 1], atol=6e-4)

    planes = scores.plane_share[0, :, 0, 0].assign_coords(plane=range(4)).sel(plane=[0, 3])
    cells = report.plot_plane_scores(planes).axes[0].collections[0].get_array()
    assert cells.mask.all(axis=1).tolist() == [False, True, True, False]


@pytest.mark.parametrize("is_lone", [False, True])
def test_a_lone_model_does_not_pass_for_an_untrained_one(is_lone, tmp_path):
    scores = trajectory().isel(step=0).drop_vars(["step"] if is_lone else [])
    page = report.write_report(scores, tmp_path / "a.html").read_text()
    assert ("training step is not known" in page) == is_lone


@pytest.mark.parametrize(
    ("select", "message"),
    [
        (lambda scores: scores.isel(layer=1), "no layer axis"),
        (lambda scores: scores.isel(prompt=0), "no prompt axis"),
        (lambda scores: scores.drop_vars("token_id"), "lack token_id"),
        (lambda scores: scores.assign_coords(position=range(2, 7)), "first position"),
    ],
)
def test_scores_that_cannot_fill_a_page_are_refused(select, message, tmp_path):
    with pytest.raises(InputError, match=message):
        report.write_report(select(trajectory()), tmp_path / "a.html")


def test_bad_input_is_refused(run, tmp_path):
    with pytest.raises(InputError, match=r"ends in \.html"):
        report.write_report(run, tmp_path / "run.json")
    with pytest.raises(InputError, match="from 0 to 2"):
        report.write_report(run, tmp_path / "a.html", members=[3])
    with pytest.raises(InputError, match="needs a run"):
        report.write_report(run.metrics, tmp_path / "a.html")


def test_every_figure_takes_axes_and_saves_in_three_formats(run, tmp_path):
    for name in report.__all__:
        if name.startswith("plot_"):
            parameters = inspect.signature(getattr(report, name)).parameters
            assert "ax" in parameters or "axes" in parameters, name
    figure, axes = report.panels(1, 13)
    assert report.plot_overview(run.metrics, run.phases(), axes) is figure
    with pytest.raises(InputError, match="4 rows of 3 axes"):
        report.plot_overview(run.metrics, run.phases(), axes[:5])
    figure = report.plot_transitions(run.phases())
    starts = [path.read_bytes()[:4] for path in report.save_figure(figure, tmp_path / "base-0.5")]
    assert starts == [b"\x89PNG", b"<?xm", b"%PDF"]
    assert report.save_figure(figure, str(tmp_path / "a.svg")) == [tmp_path / "a.svg"]
