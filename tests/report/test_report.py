"""The report page, read as data and in a browser, and the static figures' common form."""

import inspect
import json
import re
import shutil

import numpy as np
import pytest
import xarray as xr
from my_lab import Largest
from support import python, train

from jaxattn import InputError, report

HOSTILE = "</script><img src=x onerror=alert(1)><b>&amp;%{x}"


class Shouting(Largest):
    @property
    def vocabulary(self):
        return [*"0123456789", "<b>?</b>"]

    def describe(self, example):
        return HOSTILE


def data_of(path):
    return json.loads(re.search(r'application/json">(.*?)</script>', path.read_text())[1])


@pytest.fixture(scope="module")
def page(run, tmp_path_factory):
    return report.write_report(run, tmp_path_factory.mktemp("page") / "report.html")


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    """Hostile text, a member that diverges, one that is half trained and one that has not begun."""
    folder = tmp_path_factory.mktemp("troubled") / "<i>run"
    changes = {"task": Shouting(), "checkpoint.every": 25, "train.clip_norm": None, "sweep": None}
    changes |= {"sweep.train.learning_rate": [1e-2, 1e30, 2e-2, 3e-2], "train.group_size": 1}
    run = train(folder, changes)
    shutil.rmtree(max(folder.glob("groups/2/0*")))
    shutil.rmtree(folder / "groups" / "3")
    for member in (2, 3):
        (folder / "phases" / f"{member}.json").unlink()
    return report.write_report(run, folder / "report.html")


def trajectory(steps=3, layers=8, heads=2, planes=4, length=5):
    """Shaped like the results of `jaxattn.score`."""
    sizes = {"member": 1, "step": steps, "prompt": 1, "layer": layers, "head": heads}
    sizes |= {"plane": planes, "position": length, "rank": 5}
    axes = dict.fromkeys(["positional", "symbolic"], "layer head")
    axes |= {f"plane_{name}": "layer head plane" for name in ("positional", "symbolic", "share")}
    axes |= {"attention": "prompt layer head position", "answer_probability": "prompt"}
    axes |= {
        "plane_angle": "plane",
        "top_log_probability": "prompt rank",
        "top_token": "prompt rank",
    }
    axes |= dict.fromkeys(["token_id", "token"], "prompt position")
    dims = {name: ["member", "step", *inner.split()] for name, inner in axes.items()}
    draw = np.random.default_rng(0).random
    scores = xr.Dataset({name: (dims[name], draw([sizes[d] for d in dims[name]])) for name in dims})
    return scores.assign_coords(
        step=np.arange(steps) * 1000, checkpoint=("step", [HOSTILE] * steps), text=("prompt", ["a"])
    )


def test_the_page_holds_the_runs_own_figures(run, page):
    member, own = data_of(page)["members"][1], run.metrics.sel(member=1)
    assert member["transition"] == run.phases()[1].transition_step
    assert member["steps"] == own.step.values.tolist()
    np.testing.assert_allclose(dict(member["curves"])["accuracy"], own.accuracy, atol=6e-4)
    np.testing.assert_allclose(member["symbolic"], own.symbolic[:, 0], atol=6e-4)

    detail, step = member["detail"], member["detail"]["steps"][-2]
    index = list(run.examples).index(detail["text"])
    assert run.examples.answer[index] != 9  # The shortcut's answer.
    logits, activations = run.model(step, 1)(run.examples.tokens[index])
    np.testing.assert_allclose(detail["attention"][-2], activations["layer_0.pattern"], atol=6e-4)
    assert detail["answers"][-2].startswith(f"{logits[-1].argmax()} (")
    planes = run.replay({"name": "plane_scores", "examples": 32}, [step], [1]).squeeze()
    np.testing.assert_allclose(detail["planes"]["symbolic"][-2], planes.plane_symbolic, atol=6e-4)


@pytest.mark.slow
def test_troubled_members_are_shown_as_they_are(troubled):
    sound, diverged, half, waiting = data_of(troubled)["members"]
    assert diverged["outcome"].startswith("diverged") and diverged["steps"] == [0]
    assert half["outcome"].endswith("still training") and half["steps"][-1] <= 250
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
    for name in (name for name in report.__all__ if name.startswith("plot_")):
        assert {"ax", "axes"} & set(inspect.signature(getattr(report, name)).parameters), name
    figure, axes = report.panels(1, 13)
    assert report.plot_overview(run.metrics, run.phases(), axes) is figure
    with pytest.raises(InputError, match="4 rows of 3 axes"):
        report.plot_overview(run.metrics, run.phases(), axes[:5])
    figure = report.plot_transitions(run.phases())
    starts = [path.read_bytes()[:4] for path in report.save_figure(figure, tmp_path / "base-0.5")]
    assert starts == [b"\x89PNG", b"<?xm", b"%PDF"]
    assert report.save_figure(figure, str(tmp_path / "a.svg")) == [tmp_path / "a.svg"]


@pytest.fixture
def opened():
    """Opens a page in Chromium with the network off. Any request, error or alert fails the test."""
    from playwright.sync_api import sync_playwright

    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_context(offline=True).new_page()
        tab.on("console", lambda said: said.type == "error" and problems.append(said.text))
        tab.on("request", lambda r: re.match("file:|data:|blob:", r.url) or problems.append(r.url))
        tab.on("pageerror", lambda error: problems.append(error))
        tab.on("dialog", lambda dialog: problems.append(dialog))
        yield lambda path: tab.goto(path.as_uri()) and tab
        browser.close()
    assert problems == []


def pictures(tab, names=("behaviour", "plane", "attention", "pattern", "frequencies")):
    return [tab.locator(f"#{name}").screenshot() for name in names]


@pytest.mark.browser
def test_the_slider_and_the_pickers_change_what_is_drawn(run, page, opened):
    tab = opened(page)
    for change in (lambda: tab.select_option("#member", index=2), lambda: tab.fill("#step", "3")):
        before = pictures(tab)
        change()
        assert all(map(bytes.__ne__, before, pictures(tab)))
    assert tab.inner_text("#at") == "30"
    drawn = tab.evaluate("document.getElementById('plane').data[1].x")
    np.testing.assert_allclose(drawn, run.metrics.positional.sel(member=2, step=30)[0], atol=6e-4)

    before = pictures(tab)
    tab.select_option("#head", index=1)
    assert list(map(bytes.__ne__, before, pictures(tab))) == [False, True, False, True, True]

    tab.locator("#timeline").scroll_into_view_if_needed()
    box = tab.locator("#timeline .nsewdrag").bounding_box()
    tab.mouse.click(box["x"] + 0.9 * box["width"], box["y"] + box["height"] / 2, delay=100)
    assert tab.input_value("#member").startswith("1:")


@pytest.mark.browser
def test_every_troubled_member_draws_and_text_stays_text(troubled, opened):
    tab = opened(troubled)
    for member in (3, 2, 1, 0):
        tab.select_option("#member", index=member)
        assert ("no curves" in tab.inner_text("#behaviour")) == (member == 3)
    assert (tab.inner_text("#text"), tab.inner_text("h1")) == (HOSTILE, "<i>run")
    assert "<b>?</b>" in tab.locator("#attention .xtick").all_text_contents()


@pytest.mark.browser
def test_a_trajectory_scrubs_too(tmp_path, opened):
    scores = trajectory().assign_coords(layer=range(8)).sel(layer=[2, 7])
    tab = opened(report.write_report(scores, tmp_path / "scores.html"))
    assert tab.inner_text("#head").split() == ["L2H0", "L2H1", "L7H0", "L7H1"]
    before = pictures(tab, ["plane", "attention", "frequencies"])
    tab.fill("#step", "1")
    assert all(map(bytes.__ne__, before, pictures(tab, ["plane", "attention", "frequencies"])))
    assert (tab.inner_text("#at"), tab.inner_text("h1")) == ("1000", HOSTILE)
