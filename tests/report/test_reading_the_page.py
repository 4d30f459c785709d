"""What a new reader must be told by the report, and must be able to do, in Chromium."""

import re
import time

import numpy as np
import pytest
from pages import boxes, click, controls, data_of, overlap, trajectory
from playwright.sync_api import expect
from support import INDEX, start, train_index

import jaxattn
from jaxattn import report

pytestmark = [pytest.mark.browser, pytest.mark.filterwarnings("ignore::UserWarning")]
RATE = "train.learning_rate"


@pytest.fixture(scope="module")
def page(run, tmp_path_factory):
    return report.write_report(run, tmp_path_factory.mktemp("page") / "report.html", circuits=True)


@pytest.fixture(scope="module")
def hundred(tmp_path_factory):
    """Four conditions in two settings, of 25 seeds. The highest rate diverges."""
    folder = tmp_path_factory.mktemp("hundred")
    changes = {
        "train": {"steps": 100, "clip_norm": None, "group_size": 25},
        "checkpoint.every": 50,
        "evaluate": {"locate": False, "probes": []},
        "sweep": {RATE: [0.01, 1e30], "model.position.base": [100, 10000], "seed": list(range(25))},
    }
    run = train_index(folder / "run", changes)
    return run, report.write_report(run, folder / "report.html", members=[0])


def resized(tab, width):
    tab.set_viewport_size({"width": width, "height": 900})
    for _ in range(4):
        tab.evaluate("new Promise(requestAnimationFrame)")


def table_of(tab, figure):
    tab.click(f"figure:has(#{figure}) button:text('Table')")
    return tab.inner_text(f"figure:has(#{figure}) table")


def test_single_seeds_get_their_intervals_and_no_ranking(run, page, opened):
    tab = opened(page)
    summary = tab.inner_text("#summary")
    spans = ["{} to {}".format(*one.phases[-1].start_interval) for one in run.phases()]
    for text in (summary, table_of(tab, "turning"), table_of(tab, "timeline")):
        assert all(span in text for span in spans)
    assert re.findall(r"ember (\d)", summary) == ["0", "1", "2"] and "one seed" in summary
    assert all("1 seed" in text for text in tab.locator("#turning .xtick").all_text_contents())
    whiskers = tab.evaluate("byId('turning').data[0].y")
    assert whiskers[:2] == list(run.phases()[0].phases[-1].start_interval)
    assert "Its base says" in tab.inner_text("header")


def test_seeds_are_led_by_their_median(hundred, opened):
    run, page = hundred
    tab = opened(page)
    first = run.transitions().isel(condition=0)
    lead = f"of 25 seeds learnt the rule, at a median step of {first['median'].item():.0f} (96%"
    assert lead in tab.inner_text("#summary a >> nth=0 >> ..")[:120]
    assert "median of learning_rate 0.01, base 100, 25 seeds" in table_of(tab, "turning")


def test_among_a_hundred_a_name_chooses_its_member_and_divergence_is_listed(hundred, opened):
    tab = opened(hundred[1])
    names = tab.locator("#timeline .ytick text").all_text_contents()
    for at in range(0, len(names), 5):
        for down in (0.15, 0.85):
            click(tab, f"#timeline .ytick text >> nth={at}", down=down)
            assert controls(tab)[0].partition(":")[0] == names[at].partition(":")[0]
    listed = tab.locator("#member option").all_text_contents()
    assert ["(diverged)" in label for label in listed] == [False] * 50 + [True] * 50
    assert table_of(tab, "timeline").count("diverged") == 50


@pytest.mark.parametrize("width", [1280, 400])
def test_no_label_cuts_a_value(width, hundred, opened):
    tab = opened(hundred[1], "#member=25")
    resized(tab, width)
    labels = {"".join(text.split()) for text in tab.locator("#member option").all_text_contents()}
    ticks = tab.locator("#timeline .ytick text").all_text_contents()
    assert {"".join(text.split()) for text in ticks} <= labels
    conditions = [
        "".join(text.split()) for text in tab.locator("#turning .xtick").all_text_contents()
    ]
    assert len(set(conditions)) == 4 and all(
        re.search(r"base10+,?25seeds$", one) for one in conditions
    )
    assert not overlap(boxes(tab, "#timeline .ytick text"))
    shown = tab.locator("nav .choice span >> nth=0")
    assert "base 10000" in shown.inner_text()
    assert shown.evaluate("(one) => one.parentElement.scrollWidth <= one.parentElement.clientWidth")
    assert tab.evaluate("document.documentElement.scrollWidth") <= width


def test_a_fork_says_what_it_changed_and_shares_its_parents_axes(run, tmp_path, opened):
    fork = run.fork(20, {RATE: 1e-3}, members=[2], out=tmp_path / "slower", progress=False)
    tab = opened(report.write_report([run, fork], tmp_path / "both.html", members=[2]))
    summary = tab.inner_text("#summary")
    assert summary.startswith(
        "slower is a fork of member 2 of run, from step 20, with learning_rate 0.001 in place of "
        "0.01."
    )
    assert f"learnt the rule at step {run.phases()[2].transition_step} (" in summary
    assert "fork of member 2, base 10000, learning_rate 0.001" in tab.input_value("#compare")
    assert tab.is_visible("#behaviour-beside")
    ranges = "(id) => [byId(id).layout.xaxis.range, byId(id).layout.yaxis.range]"
    for name in ("behaviour", "result-0", "result-1", "result-2"):
        assert tab.evaluate(ranges, name) == tab.evaluate(ranges, f"{name}-beside")


def test_a_fork_in_arms_opens_with_its_comparison(run, tmp_path, opened):
    options = {"arms": {"halted": {RATE: 0}}, "repeats": 2, "members": [2], "progress": False}
    fork = run.fork(2, {"train.steps": 250}, out=tmp_path / "arms", **options)
    tab = opened(report.write_report(fork, tmp_path / "arms.html", members=[0]))
    delay = fork.compare().delay.sel(arm="halted").item()
    assert f"In the arm halted, the rule comes {delay:.0f} steps later" in tab.inner_text(
        "#summary"
    )
    assert tab.evaluate("byId('arms').data[0].x") == [delay]


def test_a_watched_page_keeps_reloading_and_says_when_its_trainer_is_killed(tmp_path, opened):
    def wait_until(is_so):
        deadline = time.monotonic() + 180
        while not is_so():
            assert time.monotonic() < deadline
            time.sleep(0.2)

    folder = tmp_path / "run"
    changes = ["train.steps=10000000", "checkpoint.every=200", "sweep.seed=[0,1]"]
    changes += ["evaluate.every=200", "evaluate.locate=false", "train.group_size=2"]
    with (
        start("-m", "jaxattn", "run", INDEX, *changes, "--out", folder) as trainer,
        start("-m", "jaxattn", "report", folder, "--watch") as watcher,
    ):
        try:
            page = folder / "report.html"
            wait_until(lambda: page.exists() and data_of(page)["members"][0]["last"])
            tab = opened(page)
            assert re.match(
                r"Still training at step [\d,]+ of 10,000,000. Last update",
                tab.inner_text(".status"),
            )
            tab.focus("#member")
            tab.select_option("#member", index=1)
            first = int(controls(tab)[1])
            later = f"#at:not([max='{first}']):not([max=''])[max]"
            tab.wait_for_selector(later, timeout=120_000)
            assert int(controls(tab)[1]) > first
            assert controls(tab)[0].startswith("1:")
            trainer.kill()
            assert watcher.wait(120) == 0 and "has stopped" in watcher.stderr.read()
        finally:
            trainer.kill()
            watcher.kill()
    last = jaxattn.open_run(folder).steps[-1]
    tab.wait_for_selector(f".status:has-text('has stopped at step {last:,} of')", timeout=60_000)
    assert "still training" not in tab.inner_text("body").lower()


def test_a_saved_figure_has_its_step_and_the_key_to_its_colours(page, opened):
    tab = opened(page, "#member=1&step=40")
    assert tab.inner_text(".status").startswith("Finished at step 300 of 300.")
    keys = {"behaviour": "systematic", "plane": "layer 0", "attention": "", "frequencies": "share"}
    for figure, key in keys.items():
        with tab.expect_download() as download:
            tab.click(f"figure:has(#{figure}) button:text('SVG')")
        text = " ".join(re.findall(r">([^<]+)<", download.value.path().read_text()))
        assert "step 40" in " ".join(text.split()) and key in text, figure


@pytest.mark.parametrize(
    "target", ["#jumps button >> nth=1", "figure:has(#behaviour) .legend button >> nth=0"]
)
def test_a_click_just_after_typing_a_step_counts(target, run, page, opened):
    tab = opened(page, "#member=1")
    tab.locator(target).scroll_into_view_if_needed()
    tab.fill("#at", "283")
    tab.click(target, delay=50)
    if "jumps" in target:
        assert controls(tab)[1] == str(run.phases()[1].phases[1].start)
    else:
        assert "step=283" in tab.url and "hide=behaviour.accuracy" in tab.url


def test_back_undoes_each_choice(page, opened):
    tab = opened(page)
    views = [controls(tab)]
    for name in ("member", "head"):
        tab.select_option(f"#{name}", index=1)
        views.append(controls(tab))
    for earlier in views[-2::-1]:
        tab.go_back()
        expect(tab.locator("#head")).to_have_value(earlier[2])
        expect(tab.locator("#member")).to_have_value(earlier[0])
    assert tab.url == page.as_uri()


def test_the_focus_stays_clear_of_the_bar(page, opened):
    tab = opened(page)
    tab.locator("#of-results button >> visible=true").last.focus()
    for _ in range(60):
        tab.keyboard.press("Shift+Tab")
        (bar,) = boxes(tab, "nav")
        for focused in boxes(tab, "section :focus"):
            assert focused["top"] >= bar["bottom"] or focused["bottom"] <= bar["top"]


def test_a_heads_panel_chooses_the_head_and_keeps_the_step(page, opened):
    tab = opened(page, "#member=1&step=40")
    click(tab, "#scores .nsewdrag", across=0.9)
    assert controls(tab)[1:] == ["40", "L0H1"]


def test_the_circuit_names_the_heads_that_matter(page, opened):
    tab = opened(page, "#member=1")
    edges = data_of(page)["members"][1]["circuit"]["edges"][-1]
    top = max((edge for edge in edges if edge[0] != "embedding"), key=lambda edge: abs(edge[2]))
    caption = tab.inner_text("figure:has(#circuit) .caption")
    assert re.match(rf"The heads? that matters? most (is|are) {top[0]} \(\d+%\)", caption)


def test_found_shortcuts_are_put_in_words(run, tmp_path, opened, monkeypatch):
    figures = dict.fromkeys(["agreement", "agreement_shuffled", "accuracy"], 0.5)
    rule = jaxattn.Shortcut(member=0, rule="copy", position=0, part=1, start=1, end=9, **figures)
    monkeypatch.setattr(run, "shortcuts", lambda members: [rule])
    tab = opened(report.write_report(run, tmp_path / "a.html", members=[0], shortcuts=True))
    table = tab.inner_text("figure:has(#shortcuts)")
    assert "answering with the second part of the first token" in table


def test_the_headline_of_a_language_model_names_its_most_positional_head(tmp_path, opened):
    scores = trajectory(1, layers=1, heads=2)
    rows = {"positional": [0.3, 0.9], "symbolic": [0.8, 0.1], "clearance": [20, 4]}
    rows |= {"positional_shuffled": [0.1, 0.5], "symbolic_shuffled": [1, 0.6]}
    for name, values in rows.items():
        scores[name] = scores.positional.copy(data=np.reshape(values, (1, 1, 1, 2)))
    tab = opened(report.write_report(scores, tmp_path / "a.html"))
    assert "of them, L0H1, scores 0.90, against 0.50 shuffled" in tab.inner_text("#summary")


def test_a_series_without_answers_shows_no_accuracy(tmp_path, opened):
    run = train_index(tmp_path / "run")
    config = run.export(20, path=tmp_path / "model", format="transformers") / "config.json"
    config.write_text(re.sub(r'"task": *\{[^}]*\}', '"task": null', config.read_text()))
    series = jaxattn.open_checkpoints(config.parent, " ".join(run.member_task().outputs[:3]))
    series.replay("accuracy")
    titles = (
        opened(report.write_report(series, tmp_path / "a.html")).locator("h3").all_text_contents()
    )
    assert "token accuracy" in titles and "accuracy" not in titles


def test_right_to_left_words_keep_the_order_in_which_the_model_reads_them(tmp_path, opened):
    words = ["אחד", "שתיים", "->", "3"]
    scores = trajectory().assign_coords(text=("prompt", [" ".join(words)]))
    tab = opened(report.write_report(scores, tmp_path / "a.html"))
    cell = "figure:has(#answer) tbody th"
    assert tab.inner_text(cell).split() == words
    places = [(box["top"] // 10, box["left"]) for box in boxes(tab, f"{cell} bdi")]
    assert len(places) == 4 and places == sorted(places)


def test_each_sentence_of_an_explanation_leads_to_its_figure(tmp_path, opened):
    run = train_index(tmp_path / "run", {"train.steps": 100, "evaluate.examples": 256})
    (account,) = run.explain(progress=False)
    tab = opened(report.write_report(run, tmp_path / "a.html"))
    assert f"It learnt the rule at step {account.transition.step}" in tab.inner_text(".account")
    links = tab.locator(".account dd span a")
    assert links.count() == tab.locator(".account dd span").count() >= 8
    for link in links.all():
        figure = re.search(r"figure=(\w+)", link.get_attribute("href"))[1]
        link.click()
        expect(tab.locator(f"#{figure}")).to_be_in_viewport(ratio=0.9)
    delays = [cause.delay for cause in account.causes]
    assert tab.evaluate("byId('delays').data[0].x") == pytest.approx(delays, abs=1e-3)
