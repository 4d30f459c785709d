"""`explain` on runs whose story is known by construction."""

import json

import numpy as np
import pandas as pd
import pytest
from support import INDEX, digests, train_index

import jaxattn
from jaxattn.analysis.accounts.facts import Account, Cause
from jaxattn.analysis.accounts.sentences import statements

pytestmark = pytest.mark.filterwarnings("ignore:Members .* have the same weights")
PARTS = ("shortcuts", "transition", "heads", "causes", "data")
LEARNT = {"train.steps": 150, "evaluate.examples": 256, "evaluate.probes": ["scores"]}
ONE_LAYER = {
    "model": {"layers": 1, "width": 32, "position": "ape"},
    "train": {"steps": 200, "learning_rate": 0.01, "warmup_steps": 10},
    "evaluate.probes": [],
}


def text_of(explanation):
    return " ".join(str(explanation).split())


def test_an_untrained_run_gets_no_claim(tmp_path, command):
    run = train_index(tmp_path / "run", {"train.learning_rate": 1e-9, "evaluate.examples": 256})
    status, out, _ = command("explain", run.path, "--json", "--no-report")
    (account,) = json.loads(out)
    assert (status, account["member"]) == (0, 0)
    assert not any(account[part] for part in PARTS) and set(account["gaps"]) == set(PARTS)
    assert [path.suffix for path in (run.path / "explanation").iterdir()] == [".json"]
    assert account["gaps"]["heads"].startswith("It is not shown to do better than guessing")


@pytest.mark.parametrize(
    ("frozen", "beyond", "said"),
    [
        ("later", "later", "helps to cause the change"),
        ("later", "undecided", "does not decide whether they matter more"),
        ("undecided", "later", "does not decide whether those heads caused it"),
        ("sooner", "sooner", "held it back"),
    ],
)
def test_a_cause_is_claimed_only_beyond_both_control_and_placebo(frozen, beyond, said):
    shared = {"heads": ["L0H0"], "start": 0, "stop": 99, "pairs": 5, "censored": 0, "fork": ""}
    shared |= {"delay": -30, "low": -70, "high": 10}
    causes = [
        Cause(arm="frozen", against="control", verdict=frozen, **shared),
        Cause(arm="placebo", against="control", verdict="undecided", **shared),
        Cause(arm="frozen", against="placebo", verdict=beyond, **shared),
    ]
    figures, verdict = statements([Account(member=0, causes=causes)])["causes"]
    assert "30 steps sooner (95% interval: -10 to 70)" in figures.text and said in verdict.text


@pytest.mark.slow
@pytest.mark.essential
def test_the_only_head_that_can_work_is_found_and_is_the_cause(tmp_path):
    changes = LEARNT | {"model.ablated_heads": [[0, 0]], "model.width": 32}
    run = train_index(tmp_path / "run", changes)
    (account,) = explanation = run.explain(progress=False)
    (carrier,) = [one for one in account.heads if one.when == "after"]
    assert (carrier.name, carrier.target, carrier.others_share) == ("L0H1", "the target", 0)
    assert carrier.share > 0.9 and carrier.attention > 3 * carrier.attention_uniform
    frozen, placebo, beyond = account.causes
    assert (frozen.heads, placebo.heads) == (["L0H1"], ["L0H0"])
    assert (frozen.verdict, placebo.delay, beyond.verdict) == ("later", 0, "later")
    assert account.transition.step == run.phases()[0].transition_step
    assert "helps to cause the change" in text_of(explanation)

    fork = jaxattn.open_run(run.path / "explanation" / frozen.fork)
    assert fork.is_fork_of(run) and fork.compare().delay.sel(arm="frozen") == frozen.delay
    before = digests(fork.path / "groups")
    assert run.explain(progress=False) == explanation
    for path in (run.path / "explanation").glob("*.json"):
        path.write_text("{")
    assert run.explain(progress=False) == explanation and digests(fork.path / "groups") == before


@pytest.mark.slow
def test_seeds_are_told_together_and_an_account_of_other_weights_is_dropped(tmp_path):
    changes = LEARNT | {"sweep.seed": range(5), "train.group_size": 5}
    run = train_index(tmp_path / "run", changes)
    explanation = run.explain(progress=False)
    assert [account.causes[0].pairs for account in explanation] == [5] * 5
    median = np.median([timeline.transition_step for timeline in run.phases()])
    assert f"5 of 5 seeds learnt the rule, at a median step of {median:.0f} (94%" in text_of(
        explanation
    )
    page = tmp_path / "a.html"
    assert "What happened" in jaxattn.report.write_report(run, page).read_text()
    run = train_index(tmp_path / "run", changes | {"train.steps": 160})
    assert "What happened" not in jaxattn.report.write_report(run, page).read_text()


@pytest.mark.slow
def test_a_planted_shortcut_is_named_and_gets_no_cause(tmp_path):
    draws = np.random.default_rng(0)
    tokens = draws.integers(0, 8, (2000, 9))
    answer = draws.integers(0, 8, 2000)
    held_out = np.arange(2000) >= 1500
    tokens[~held_out, 4] = answer[~held_out]
    task = {"name": "dataset", "tokens": tokens, "answer": answer, "held_out": held_out}
    run = jaxattn.train(ONE_LAYER | {"task": task}, out=tmp_path / "run", progress=False)
    (account,) = run.explain(progress=False)
    taken = account.shortcuts[-1]
    assert (taken.words, taken.end) == ("answering with the fifth token", 201)
    assert taken.strength > 0.95 and taken.baseline < 0.2
    assert not account.transition and not account.causes and not account.data
    assert {carrier.when for carrier in account.heads} == {"before"}


@pytest.mark.slow
def test_rows_with_wrong_labels_held_it_back_and_an_idle_column_did_nothing(tmp_path):
    draws = np.random.default_rng(0)
    digits = draws.integers(0, 8, (3000, 12))
    is_test = np.arange(3000) >= 2400
    is_noisy = (draws.random(3000) < 0.15) & ~is_test
    table = {
        "input": ["".join(map(str, row)) for row in digits],
        "answer": np.where(is_noisy, (digits[:, 2] + 1) % 8, digits[:, 2]),
        "split": np.where(is_test, "test", "train"),
        "strata.source": np.where(is_noisy, "scraped", "checked"),
        "strata.day": draws.integers(0, 3, 3000),
    }
    pd.DataFrame(table).to_csv(tmp_path / "digits.csv", index=False)
    task = {"name": "dataset", "path": str(tmp_path / "digits.csv"), "fresh_share": 0}
    run = jaxattn.train(ONE_LAYER | {"task": task}, out=tmp_path / "run", progress=False)
    (account,) = run.explain(progress=False)
    effects = {kind.kind: kind.effect for kind in account.data}
    assert effects["examples with source scraped"] == "held back"
    assert [effects[f"examples with day {day}"] for day in range(3)] == [None] * 3


@pytest.mark.slow
def test_a_series_gets_the_parts_that_need_no_training(tmp_path, command):
    run = train_index(
        tmp_path / "run", LEARNT | {"model.ablated_heads": [[0, 0]], "model.width": 32}
    )
    for step in (0, 1, 150):
        run.export(step, path=tmp_path / "trainer" / f"checkpoint-{step}", format="transformers")
    assert command("checkpoints", "trainer", "--probe", "accuracy", "--out", "series")[0] == 0
    (account,) = json.loads(command("explain", "series", "--json")[1])
    assert [account["transition"][key] for key in ("low", "step", "high")] == [2, 150, 150]
    assert [(head["when"], head["head"]) for head in account["heads"]] == [("after", 1)]
    assert not account["shortcuts"] and not account["causes"] and not account["data"]
    assert "reached 90% on the" in (tmp_path / "series" / "report.html").read_text()


@pytest.mark.slow
def test_a_wide_run_ends_in_25_lines_and_is_explained_only_in_part(tmp_path, command):
    rates = [0.001 * (1 + number) for number in range(40)]
    changes = [f"sweep.train.learning_rate={rates}", "train.group_size=40", "evaluate.locate=false"]
    status, out, _ = command("run", INDEX, *changes, "--out", "run", "--no-report")
    assert status == 0 and out.count("\n") <= 25 and "and 33 more" in out
    assert out.splitlines()[-1].startswith("Next: jaxattn explain run --members ")
    status, _, err = command("explain", "run")
    assert status == 2 and "--members" in err
