"""Ordinary mistakes get an error that names the cause, and leave nothing behind."""

import csv
import json
import signal
import subprocess
import sys
import tomllib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from my_lab import Largest
from support import INDEX, OWN_CODE, ROOT, python, random_model, start, train_index

import jaxattn
from jaxattn import Edit, InputError, Labelled, probes, report
from jaxattn.settings.files import read_assignments, read_file

pytestmark = pytest.mark.usefixtures("unchecked_types")


def test_python_calls_raise_input_error(run, tmp_path):
    model, page = random_model(), tmp_path / "page.html"
    calls = {
        "must be a dict": lambda: jaxattn.train(INDEX, "some/out"),
        "Overrides must": lambda: run.fork(5, "some/out", out=tmp_path / "fork"),
        "be a dict": lambda: run.replay("accuracy", [0], overrides=["task.length=3"]),
        "as text or as a Path": lambda: jaxattn.train(INDEX, out=3),
        "Give a path": lambda: jaxattn.open_run(run),
        "list of 1 to": lambda: report.write_report(run, page, members=1),
        "one number of steps": lambda: run.aligned([]),
        "over member and step": lambda: run.aligned([0], run.metrics.sel(member=0)),
        "between 0 and 1": lambda: run.transitions("high"),
        "Unknown setting 'to'": lambda: probes.Patch(to=1),
        "by name": lambda: probes.Scores(64),
        "train.steps: needs a number": lambda: jaxattn.Config(task="index", train={"steps": "x"}),
        "equally long": lambda: model([[1, 2, 3], [1, 2]]),
        "must be integers": lambda: model(np.zeros((2, 0), int)),
        "one for each of 2": lambda: model([[1, 2], [3, 4]], scale=[1, 2, 3]),
        "Give edits": lambda: model([1, 2], edits=Edit("final", 0.0)),
        "as in model": lambda: model.with_edits([Edit("final", 0.0)]),
        "a Task and an Example": lambda: probes.Accuracy()(model, Largest(), run.examples.tokens),
        "needs a task": lambda: jaxattn.check_task(Largest),
        "needs a dataset": lambda: jaxattn.save(run.phases(), tmp_path / "phases.csv"),
        "needs a Matplotlib figure": lambda: report.save_figure(run.metrics, tmp_path / "figure"),
        "is not text": lambda: jaxattn.train({"task": "index\ud83d"}),
        "Give a path as": lambda: jaxattn.score(None),
    }
    for message, call in calls.items():
        with pytest.raises(InputError, match=message):
            call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("gs://bucket/run", "local or mounted disk"),
        ("~nobody-at-all/run", "no user's home"),
        ("loop/run", "levels of symbolic links"),
        ("x" * 300, "name too long"),
        ("\udcff", "not text"),
    ],
    ids=["url", "home", "loop", "long", "bytes"],
)
def test_every_path_is_checked(command, run, tmp_path, path, message):
    (tmp_path / "loop").symlink_to("loop")
    for arguments in [
        ("run", INDEX, "--out", path, "--dry-run"),
        ("run", path),
        ("phases", path),
        ("report", path),
        ("report", run.path, "--out", f"{path}.html"),
        ("metrics", run.path, "--out", f"{path}.csv"),
        ("fork", run.path, "--step", 5, "--out", path),
        ("score", path),
        ("score", "model", "--out", path),
        ("score", "model", "--prompts", path),
        ("reproduce", "pairs", "--out", path),
    ]:
        status, _, errors = command(*arguments)
        assert (arguments, status, message in errors) == (arguments, 2, True), errors
    assert [entry.name for entry in tmp_path.iterdir()] == ["loop"]


@pytest.mark.parametrize("text", ["[1,000, 2,000]", "[0,001]", "{steps: 10,000, batch: 8}"])
def test_a_comma_inside_a_number_is_refused(text):
    with pytest.raises(InputError, match="the comma in"):
        read_assignments([f"train={text}"])


def test_commas_that_are_spaced_in_two_ways_are_refused():
    with pytest.raises(InputError, match="the comma in 1,500"):
        read_assignments(["steps=[1,500, 2,500]"])
    assert read_assignments(["width=[64,128,256]"]) == {"width": ["64", "128", "256"]}


def test_an_escaped_emoji_is_read_as_one(tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps({"task": "index😀"}))
    assert read_file(tmp_path / "mine.json") == {"task": "index😀"}
    with pytest.raises(InputError, match="Did you mean 'index'"):
        jaxattn.estimate(tmp_path / "mine.json")


def with_parameter(name, value):
    class Odd(jaxattn.Encoding):
        def init_bias(self, key, geometry):
            return {name: value}

    return {"model.position": Odd()}


def recording(results, **changes):
    class Odd(jaxattn.Probe):
        def measure(self, model, task, examples):
            return results

    return {"evaluate.probes": [Odd()], **changes}


def along(*dims, labels=None):
    return Labelled(np.ones((2,) * len(dims)), dims, labels and dict.fromkeys(dims, labels))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (with_parameter("mlp.0.weight", np.float32(1)), "without dots or slashes"),
        (with_parameter("slopes", np.ones(0, np.float32)), "no empty array"),
        (with_parameter("slopes", np.ones(1, jnp.bfloat16)), "must be a float32 array"),
        (recording({"head": along("head")}), "'head' names two"),
        (recording({"seed": 1.0}, **{"sweep.seed": [0, 1]}), "'seed' names two"),
        (recording({"x": along("key", "key")}), "repeats an axis"),
        (recording({0: 1.0}), "with text"),
        (recording({"x": 1j}), "must be real"),
        (recording({"x": along("kind", labels=[b"a", b"b"])}), "cannot be stored"),
    ],
)
def test_what_could_not_be_saved_or_read_fails_at_the_dry_run(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        jaxattn.estimate(INDEX, changes, tmp_path / "run")


@pytest.mark.slow
def test_names_that_a_file_format_reserves_are_exported(tmp_path):
    metrics = train_index(tmp_path / "run", recording({"attn/mean": along("value")})).metrics
    for suffix in ("nc", "csv"):
        jaxattn.save(metrics, tmp_path / f"metrics.{suffix}")
    assert xr.load_dataset(tmp_path / "metrics.nc", engine="h5netcdf")["attn.mean"].mean() == 1
    *_, row = sorted(
        csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()),
        key=lambda row: row["value_label"],
    )
    assert (row["variable"], row["value_label"], float(row["value"])) == ("attn/mean", "1", 1)


def test_a_probe_may_repeat_labels_and_go_without_a_task():
    (probe,) = recording({"x": along("token", labels=["a", "a"])})["evaluate.probes"]
    found = probe(random_model(), None, Largest().batch(jax.random.key(0), 1))
    assert found["x"].axes == (("token", ("a", "a")),)


def test_a_figure_has_the_format_that_its_name_says(tmp_path):
    (path,) = report.save_figure(report.panels(1, 1)[0], tmp_path / "figure.jpg")
    assert path.read_bytes().startswith(b"\xff\xd8")


@pytest.mark.slow
def test_a_replay_that_cannot_fit_in_memory_is_refused(tmp_path, monkeypatch):
    run, longer = train_index(tmp_path), {"task.extra_tokens": 16_000}
    with pytest.raises(InputError, match=r"This replay needs .* of memory"):
        run.replay({"name": "patterns", "examples": 48}, overrides=longer)
    monkeypatch.setattr("jaxattn.runtime.compiling.memory_of", lambda device: 10**8)
    with pytest.raises(InputError, match=r"One computation needs .* of memory"):
        run.replay("previous_token", [0], overrides={"task.extra_tokens": 2000})


@pytest.mark.slow
def test_the_report_and_scores_check_memory(run, tmp_path, monkeypatch):
    from language_models import TEXT, save_model

    model = jaxattn.pretrained.load(save_model(tmp_path / "model"))
    monkeypatch.setattr("jaxattn.runtime.compiling.memory_of", lambda device: 100)
    with pytest.raises(InputError, match="of memory"):
        jaxattn.score(model, f"{TEXT} red", bos=False, temperature=0.3)
    assert (
        "of memory"
        in report.write_report(jaxattn.open_run(run.path), tmp_path / "a.html").read_text()
    )


def limited(kind, limit, *arguments):
    """A command under a `ulimit`. The shell sets it, since JAX's threads rule out `preexec_fn`."""
    script = f'trap "" XFSZ; ulimit {kind} {limit}; exec "$@"'
    command = "bash", "-c", script, "-", sys.executable, "-m", "jaxattn", *map(str, arguments)
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_a_batch_too_large_for_ulimit_is_refused_before_the_folder_is_made(tmp_path):
    done = limited("-v", 6_000_000, "run", INDEX, "train.batch=3e6", "--out", tmp_path / "run")
    assert (done.returncode, "of memory" in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_save_that_fails_inside_orbax_gives_one_message(tmp_path):
    script = f"""
import resource, signal, numpy, jaxattn
from pathlib import Path
from jaxattn.runs.export import write_params
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    write_params(Path({str(tmp_path)!r}, "out"), "orbax", {{n: numpy.ones(10**6) for n in "abc"}})
except jaxattn.StorageError as error:
    print(error)
"""
    done = python("-c", script)
    assert "What was saved before is intact" in done.stdout and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_compiling_ends_the_command_with_status_1(tmp_path, number):
    # Compiling never ends here, so the command can only end by leaving it behind.
    script = """
import sys, threading, jax
from jaxattn.cli import main
def compile_forever(*_):
    print("compiling", file=sys.stderr)
    threading.Event().wait()
jax.stages.Lowered.compile = compile_forever
main()
"""
    with start("-c", script, "run", INDEX, "--out", tmp_path / "run") as process:
        assert any("compiling" in line for line in process.stderr)
        process.send_signal(number)
        try:
            assert process.wait(timeout=60) == 1
        finally:
            process.kill()
        assert "Interrupted" in process.stderr.read()
    assert not (tmp_path / "run").exists()


def test_a_signal_during_garbage_collection_is_not_lost():
    script = """
import gc, signal
from jaxattn.cli.working import interruptible
def command():
    gc.callbacks.append(lambda *_: signal.raise_signal(signal.SIGTERM))
    gc.collect()
interruptible(command)()
"""
    done = python("-c", script)
    assert (done.returncode, done.stderr) == (1, "Interrupted. What was saved is intact.\n")


WORKERS = """
import multiprocessing, sys, jaxattn

def loss(run):
    return float(run.replay("accuracy", [2], [0]).loss.item())

def outcome(run):
    return run.phases()[0].outcome

if __name__ == "__main__":
    run = jaxattn.train(sys.argv[1], {"sweep": None, "train.steps": 2}, "run", progress=False)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(loss, [jaxattn.open_run("run")]) == loss(run)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(outcome, [run]) == outcome(run)
        pool.apply(loss, [run])
"""


@pytest.mark.slow
def test_a_run_with_own_code_works_in_a_spawned_worker_and_a_forked_one_is_told(tmp_path):
    (tmp_path / "script.py").write_text(WORKERS)
    done = python("script.py", OWN_CODE / "my_sweep.yaml", own_code=False, cwd=tmp_path)
    assert "get_context('spawn')" in done.stderr.splitlines()[-1], done.stderr
    assert "line 16, in <module>" in done.stderr


def test_the_version_is_that_of_the_package():
    assert (
        jaxattn.__version__
        == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    )
