"""The report in Chromium, used as a reader would use it."""

import re

import numpy as np
import pytest
from pages import HOSTILE, boxes, click, controls, overlap, trajectory, troubled_page

from jaxattn import report

pytestmark = pytest.mark.browser
FIGURES = ("behaviour", "scores", "plane", "attention", "pattern", "frequencies")


@pytest.fixture(scope="module")
def page(run, tmp_path_factory):
    return report.write_report(run, tmp_path_factory.mktemp("page") / "report.html")


def drawn(tab, names=FIGURES):
    script = "(id) => JSON.stringify([byId(id).data, byId(id).layout.annotations])"
    return [tab.evaluate(script, name) for name in names]


def assert_fits(tab, width):
    for _ in range(4):  # It is drawn again a frame after it has seen its new width.
        tab.evaluate("new Promise(requestAnimationFrame)")
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    pictures = boxes(tab, "figure .svg-container")
    assert not overlap(boxes(tab, "figure")) and not overlap(pictures)
    for picture, holder in zip(pictures, boxes(tab, ".plot"), strict=True):
        assert abs(picture["width"] - holder["width"]) < 2
        assert picture["height"] == holder["height"] > 70
    for labels in ("#plane .annotation-text", "#attention .xtick text", "#attention .ytick text"):
        assert not overlap(boxes(tab, labels)), labels


@pytest.mark.essential
def test_the_controls_change_what_is_drawn(run, page, opened):
    tab = opened(page)
    for change in (lambda: tab.select_option("#member", index=2), lambda: tab.fill("#step", "3")):
        before = drawn(tab)
        change()
        assert all(map(str.__ne__, before, drawn(tab)))
    tab.fill("#at", "283")
    tab.press("#at", "Enter")
    assert "Values are of step 280" in tab.inner_text("figure:has(#plane)")
    dots = tab.evaluate("byId('plane').data.at(-1).x")
    np.testing.assert_allclose(dots, run.metrics.positional.sel(member=2, step=280)[0], atol=6e-4)
    assert "model.position.base: 10000" in tab.inner_text("#settings")

    for name, changes in [("head", [0, 1, 1, 0, 1, 1]), ("example", [0, 0, 0, 1, 1, 0])]:
        before = drawn(tab)
        tab.select_option(f"#{name}", index=1)
        assert list(map(str.__ne__, before, drawn(tab))) == changes


def test_back_and_a_sent_address_give_the_same_view(page, opened):
    tab = opened(page)
    tab.select_option("#member", index=2)
    tab.select_option("#head", index=1)
    tab.fill("#step", "4")
    chosen = controls(tab)
    figures = drawn(tab)
    assert f"#member=2&step={chosen[1]}&head=L0H1" in tab.url
    tab.goto("data:text/html,elsewhere")
    tab.go_back()
    assert (controls(tab), drawn(tab)) == (chosen, figures)
    tab.goto(page.as_uri() + "#member=99&step=-4&head=<b>")
    assert controls(tab)[1:] == ["300", "L0H0"]
    tab.goto(page.as_uri() + f"#member=2&step={chosen[1]}&head=L0H1")
    assert (controls(tab), drawn(tab)) == (chosen, figures)


def test_figures_reflow_after_a_control_was_used_and_at_400_pixels(page, opened):
    tab = opened(page)
    for width, step in [(1200, "3"), (400, "5"), (1280, "2")]:
        tab.fill("#step", step)
        tab.set_viewport_size({"width": width, "height": 900})
        assert_fits(tab, width)


def test_every_boundary_can_be_reached_and_a_name_chooses_its_member(run, page, opened):
    tab = opened(page, "#member=0&axis=linear")
    click(tab, "#timeline .ytick text >> nth=1")
    starts = [phase.start for phase in run.phases()[1].phases]
    assert controls(tab)[0].startswith("1:") and set(starts) <= set(tab.evaluate("stops()"))
    click(tab, "#timeline .nsewdrag", starts[-1] / 300 + 0.001)
    assert controls(tab)[1] == str(starts[-1])
    assert "Values are of" not in tab.inner_text("#of-heads")
    tab.click("#jumps button >> nth=1")
    assert controls(tab)[1] == str(starts[1])
    tab.click("#summary a >> nth=0")
    assert controls(tab)[1] == str(run.phases()[0].transition_step)


def test_a_hidden_curve_stays_hidden_and_two_members_stand_side_by_side(run, page, opened):
    tab = opened(page, "#member=0&compare=2")
    tab.click("figure:has(#behaviour) .legend button >> nth=0")
    tab.fill("#step", "6")
    hidden = "(id) => byId(id).data.filter((trace) => !trace.visible).map((trace) => trace.key)"
    for name, member in [("behaviour", 0), ("behaviour-beside", 2)]:
        assert tab.evaluate(hidden, name) == ["behaviour.accuracy"]
        plane = name.replace("behaviour", "plane")
        dots = tab.evaluate("(id) => byId(id).data.at(-1).y", plane)
        heading = tab.inner_text(f"figure:has(#{plane}) h3")
        step = int(re.search(r"step (\d+)", heading)[1])
        expected = run.replay("scores", [step], [member]).symbolic[0, 0, 0]
        np.testing.assert_allclose(dots, expected, atol=6e-4)
    left, right = boxes(tab, "#behaviour, #behaviour-beside")
    assert left["right"] < right["left"] and abs(left["top"] - right["top"]) < 40
    assert not overlap(boxes(tab, "figure"))


def test_a_figure_saves_and_its_numbers_can_be_read_by_keyboard(run, page, opened):
    tab = opened(page, "#member=1")
    for kind, sign in [("SVG", b"<svg"), ("PNG", b"\x89PNG")]:
        with tab.expect_download() as download:
            tab.click(f"figure:has(#scores) button:text('{kind}')")
        content = download.value.path().read_bytes()
        assert content.startswith(sign) and (kind == "PNG" or b"symbolic, shuffled" in content)
    tab.keyboard.press("Tab")
    tab.keyboard.press("Enter")
    step, head, positional, *_ = tab.locator("figure:has(#scores) tr").last.inner_text().split()
    expected = run.metrics.positional.sel(member=1, step=300, layer=0, head=1).item()
    assert (step, head, float(positional)) == ("300", "L0H1", pytest.approx(expected, abs=6e-4))


def test_each_of_several_close_heads_is_chosen_by_its_own_label_or_dot(tmp_path, opened):
    scores = trajectory(layers=4, length=60)
    scores["positional"] = 0.1 + 0.008 * scores.layer + 0 * scores.positional
    scores["symbolic"] = 0.9 + 0.012 * scores["head"] + 0 * scores.symbolic
    tab = opened(report.write_report(scores, tmp_path / "close.html"))
    for at, name in list(enumerate(tab.evaluate("headNames(view.member)")))[::3]:
        click(tab, f"#plane .annotation-text:has-text('{name}')")
        assert controls(tab)[2] == name
        click(tab, f"#plane .point >> nth={7 - at}")
        assert controls(tab)[2] == f"L{(7 - at) // 2}H{(7 - at) % 2}"
    tab.set_viewport_size({"width": 400, "height": 900})
    assert_fits(tab, 400)


def test_one_checkpoint_has_no_step_and_names_every_head(tmp_path, opened):
    tab = opened(report.write_report(trajectory(1, layers=6, heads=4), tmp_path / "one.html"))
    assert not tab.is_visible("#step")
    assert not tab.is_visible("#behaviour")
    assert tab.is_visible("#lean")
    assert len(boxes(tab, "#attention .ytick text")) == 24
    assert len(boxes(tab, "#plane .annotation-text")) == 24


@pytest.mark.essential
def test_every_troubled_member_draws_and_text_stays_text(tmp_path, opened):
    tab = opened(troubled_page(tmp_path))
    for member in (3, 2, 1, 0):
        tab.select_option("#member", index=member)
        assert ("no curves" in tab.inner_text("#of-behaviour")) == (member == 3)
    assert HOSTILE in tab.inner_text("figure:has(#answer)") and tab.inner_text("h1") == "<i>run"
    assert "<b>?</b>" in tab.locator("#attention .xtick").all_text_contents()


@pytest.mark.parametrize("heads", [2, 40])
def test_a_trajectory_scrubs_too(heads, tmp_path, opened):
    scores = trajectory(heads=heads).assign_coords(layer=range(8)).sel(layer=[2, 7])
    tab = opened(report.write_report(scores, tmp_path / "scores.html"))
    assert tab.evaluate("headNames(view.member)")[::heads] == ["L2H0", "L7H0"]
    before = drawn(tab, ["scores", "plane", "attention", "frequencies"])
    tab.fill("#step", "1")
    assert all(map(str.__ne__, before, drawn(tab, ["scores", "plane", "attention", "frequencies"])))
    assert (controls(tab)[1], tab.inner_text("h1")) == ("1000", HOSTILE)
    assert tab.is_visible("#leans") == (heads == 40)
