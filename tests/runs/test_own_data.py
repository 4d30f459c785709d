"""Runs on a user's own data, from the first command to a replay somewhere else."""

import itertools
import json
import pickle
import re
import shutil

import numpy as np
import pytest
from support import ROOT, assert_same_bits, assert_same_run

import jaxattn
from jaxattn import InputError
from jaxattn.runs.forking.branches import Branch
from jaxattn.runs.forking.plan import plan_fork
from jaxattn.settings import flatten
from jaxattn.store import RunFolder

DIGITS = np.random.default_rng(0).permutation(10_000)[:200, None] // 10 ** np.arange(4) % 10
TABLE = "input,answer\n" + "".join(f"{' '.join(map(str, row))},{row[0] % 3}\n" for row in DIGITS)
SMALL = {
    "model": {"layers": 1, "width": 16, "heads": 2, "mlp_width": 32},
    "train": {"steps": 30, "batch": 24, "warmup_steps": 0, "schedule": "constant"},
    "train.learning_rate": 0.02,
    "evaluate.probes": [],
    "checkpoint.every": 10,
}


def train(source, out, changes=None):
    return jaxattn.train(source, flatten(SMALL) | (changes or {}), out, progress=False)


@pytest.fixture
def table(tmp_path):
    (tmp_path / "digits.csv").write_text(TABLE)
    return tmp_path / "digits.csv"


@pytest.mark.slow
def test_a_run_keeps_its_data_and_needs_no_file_afterwards(table, tmp_path):
    whole = train(table, tmp_path / "whole", {"checkpoint.every": 1})
    train(table, tmp_path / "run")
    table.unlink()
    run = jaxattn.open_run(shutil.move(tmp_path / "run", tmp_path / "moved"))
    assert len(list((run.path / "data").iterdir())) == 1
    assert_same_bits(run.params(17), whole.params(17))

    trained = run.member_task().side(held_out=False)
    said = np.argmax(run.model(10)(trained.tokens).logits[:, -1], axis=-1)
    fit = float(np.mean(said == trained.answer[:, 0]))
    assert len(said) == 160 and run.metrics.train_accuracy.sel(step=10).item() == pytest.approx(fit)
    assert run.replay("accuracy", [10]).train_accuracy.item() == pytest.approx(fit)
    assert pickle.loads(pickle.dumps(run.member_task())).count(held_out=True) == 40

    run.fork(10, {}, out=tmp_path / "fork", progress=False)
    shutil.rmtree(run.path)
    assert_same_bits(jaxattn.open_run(tmp_path / "fork").params(27), whole.params(27))


@pytest.mark.slow
def test_a_moved_or_resaved_file_resumes_and_a_changed_one_is_refused(table, tmp_path):
    whole = train(table, tmp_path / "whole")
    train(table, tmp_path / "run", {"train.steps": 20})
    table.write_text(TABLE + "1 1 1 1,0\n")
    with pytest.raises(InputError, match=r"data has changed .*digits.csv"):
        train(table, tmp_path / "run")
    (tmp_path / "other.csv").write_text(TABLE.replace(",", ";"))
    assert_same_run(train(tmp_path / "other.csv", tmp_path / "run"), whole, [20, 30])


def write_rows(path, rows, shift=0):
    lines = [f"{' '.join(map(str, row))},{(row[0] + shift) % 3}\n" for row in rows]
    path.write_text("input,answer\n" + "".join(lines))


@pytest.fixture
def two_files(tmp_path):
    write_rows(tmp_path / "train.csv", DIGITS[:160])
    write_rows(tmp_path / "test.csv", DIGITS[160:])
    changes = {"task.held_out_path": tmp_path / "test.csv", "task.fresh_share": 0}
    return train(tmp_path / "train.csv", tmp_path / "run", changes)


def test_a_replay_and_a_fork_use_the_edited_file_that_they_name(two_files, tmp_path):
    run = two_files
    write_rows(tmp_path / "train.csv", DIGITS[:160], shift=1)
    write_rows(tmp_path / "test.csv", DIGITS[160:], shift=1)
    said = np.argmax(run.model(30)(DIGITS[160:]).logits[:, -1], axis=-1)
    on_old = np.mean(said == DIGITS[160:, 0] % 3)
    on_new = np.mean(said == (DIGITS[160:, 0] + 1) % 3)
    assert on_old != on_new

    named = run.replay("accuracy", [30], overrides={"task.held_out_path": tmp_path / "test.csv"})
    assert named.accuracy.item() == pytest.approx(on_new)
    assert named.train_accuracy.item() == run.metrics.train_accuracy.sel(step=30).item()
    assert run.replay("accuracy", [30]).accuracy.item() == pytest.approx(on_old)

    changes = {"task.path": tmp_path / "train.csv"}
    fork = plan_fork(run._history(), [Branch(0, 10, changes)], RunFolder(tmp_path / "fork"))
    task = fork.configs[0].task
    np.testing.assert_array_equal(task.side(False).answer[:, 0], (DIGITS[:160, 0] + 1) % 3)
    np.testing.assert_array_equal(task.side(True).answer[:, 0], DIGITS[160:, 0] % 3)


def test_examples_that_were_trained_on_cannot_become_held_out(two_files, table, tmp_path):
    write_rows(tmp_path / "test.csv", DIGITS[150:])
    with pytest.raises(InputError, match=r"10 of the 50 examples .* were trained on"):
        two_files.replay("accuracy", [30], overrides={"task.held_out_path": tmp_path / "test.csv"})

    run = train(table, tmp_path / "split")
    with pytest.raises(InputError, match=r"60 of the 100 examples .* were trained on"):
        run.fork(10, {"task.train_share": 0.5}, out=tmp_path / "fork", progress=False)
    assert not (tmp_path / "fork").exists()
    with pytest.raises(InputError, match="were trained on"):
        run.model(10, overrides={"task.split_seed": 1})
    run.model(10, overrides={"task.train_share": 0.9})  # It holds out some of the same examples.


def test_a_damaged_copy_of_the_data_is_noticed(table, tmp_path):
    (stored,) = train(table, tmp_path / "run").path.glob("data/*")
    arrays = dict(np.load(stored))
    np.savez(stored, **arrays | {"answer": arrays["answer"][::-1]})
    with pytest.raises(jaxattn.StorageError, match="is damaged"):
        jaxattn.open_run(tmp_path / "run").replay("accuracy", [10])


@pytest.mark.slow
def test_a_model_that_fits_noise_has_memorised(tmp_path):
    noise = np.random.default_rng(1).integers(0, 8, 200)
    task = {"name": "dataset", "tokens": DIGITS, "answer": noise}
    run = train({"task": task}, tmp_path, {"train.batch": "all", "train.steps": 300})
    (timeline,) = run.phases()
    assert (timeline.outcome, timeline.transition_step) == ("memorised", None)
    start = timeline.phases[-1].start
    before, after = run.replay("accuracy", [start - 1, start]).train_accuracy.values.ravel()
    assert before < 0.9 <= after


@pytest.mark.slow
def test_held_out_rows_that_were_trained_on_are_said_and_make_no_model_systematic(tmp_path):
    rows = np.r_[0:150, 0:150, 150:160]
    noise = np.random.default_rng(1).integers(0, 8, 200)
    task = jaxattn.tasks.Dataset(
        tokens=DIGITS[rows], answer=noise[rows], held_out=np.arange(310) >= 150, fresh_share=0
    )
    with pytest.warns(UserWarning) as said:
        run = train({"task": task}, tmp_path, {"train.batch": "all", "train.steps": 300})
        (timeline,) = run.phases()
    assert "150 of the 160 held-out examples also occur in training" in str(said[0].message)
    assert run.metrics.accuracy[0, -1] > 0.9
    assert timeline.overlap == 150
    assert timeline.outcome == "undecided"  # Only ten of the held-out rows are new.


@pytest.mark.slow
def test_a_table_becomes_phases_scores_and_a_report_in_one_command(command, table, tmp_path):
    status, out, errors = command("run", "digits.csv", "train.steps=200")
    assert status == 0 and "learnt the rule" in out and "160 training" in errors
    assert "L1H3" in command("phases", "checkpoints/digits")[1]
    assert (tmp_path / "checkpoints" / "digits" / "report.html").exists()
    _, out, _ = command("ask", "checkpoints/digits", "4 0 0 7", "--steps", "200")
    assert re.search(r"200 +1 \(\d+%\)", out)
    status, _, errors = command("ask", "checkpoints/digits", "4 x 0 7")
    assert status == 2 and "'x' is not in this run's data" in errors


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*also occur in training")
def test_a_language_model_is_judged_against_a_bigram_model(tmp_path):
    book = tmp_path / "book.txt"
    book.write_bytes(b"".join(path.read_bytes() for path in sorted(ROOT.glob("jaxattn/*/*.py"))))
    sizes = {"task.length": 16, "model.width": 32, "train.steps": 400, "evaluate.every": 50}
    run = train(book, tmp_path / "run", sizes)
    (timeline,), last = run.phases(), run.metrics.isel(member=0, step=-1)
    assert [phase.name for phase in timeline.phases] == ["chance", "transition", "systematic"]
    bigram = last.baseline_loss.sel(baseline="bigram").item()
    assert last.loss < bigram == timeline.last_results["loss of bigram"]
    assert last.accuracy < 0.1 < last.token_accuracy and "bigram" in timeline.describe_rule()

    (by_tokens,) = run.phases(metric="token_accuracy", above=0.3)
    turn = by_tokens.transition_step
    before, after = run.replay("accuracy", [turn - 1, turn]).token_accuracy.values.ravel()
    assert before < 0.3 <= after
    with pytest.raises(InputError, match="see the next token"):
        run.replay("accuracy", [0], overrides={"model.causal": False})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"phases.metric": "los"}, "'los' is not recorded.*'loss'"),
        ({"phases.metric": "loss"}, "needs a threshold"),
    ],
)
def test_phases_that_could_not_be_judged_are_refused_first(changes, message, table, tmp_path):
    with pytest.raises(InputError, match=message):
        train(table, tmp_path / "run", changes)
    assert not list(tmp_path.glob("run/groups/*/0*"))


@pytest.mark.slow
def test_whole_answers_and_each_stratum_reach_the_user(command, tmp_path):
    words = [" ".join(word) for n in (2, 3, 4) for word in itertools.product("abcd", repeat=n)]
    rows = [(word, word[::-1], "short" if len(word) < 7 else "long", word[0]) for word in words]
    (tmp_path / "back.txt").write_text("".join("{}={};{};{}\n".format(*row) for row in rows))
    line = "task.line={input}={answer};{strata.size};{first}"
    status, _, errors = command("run", "back.txt", line, "train.steps=60")
    assert status == 0 and errors.count("It reads") == 2 and "training: 'first'" in errors

    run = jaxattn.open_run(tmp_path / "checkpoints" / "back")
    answers = run.answers(60)
    inputs, right = zip(*answers.example.str.split(" -> "), strict=True)
    assert (answers.written == list(right)).tolist() == answers.correct.tolist()
    assert 0 < answers.correct.mean() < 1
    assert answers["first"].tolist() == [text[0] for text in inputs]
    by_size = answers.groupby("size").correct.mean()
    recorded = run.metrics.accuracy_by_size.swap_dims(size="size_name")[0, -1].to_series()
    assert recorded.to_dict() == pytest.approx(by_size.to_dict())
    out = command("phases", run.path)[1]
    for column in ("size", "first"):
        for level, share in answers.groupby(column).correct.mean().items():
            assert re.search(rf"{column} +{level} +\d+ +\S+ +{share:.2f}", out)

    wrong = answers[~answers.correct].iloc[0]
    assert run.generate(wrong.example, 60) == wrong.written
    _, out, _ = command("ask", run.path, wrong.example, "--steps", "60")
    assert f"{wrong.written} ({wrong.probability:.0%})" in out
    page = (run.path / "report.html").read_text()
    data = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])
    assert data["members"][0]["detail"]["wrong"]["rows"][0] == [wrong.example, wrong.written]
