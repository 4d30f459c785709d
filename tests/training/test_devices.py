"""Several devices, shards of a sweep, and lowering for accelerators."""

import json
import os
import subprocess
from functools import partial

import jax
import numpy as np
import pytest
from support import SMALL, assert_same_bits, assert_same_run, digests, python, start, train

import jaxattn
from jaxattn import InputError, StorageError
from jaxattn.runs.measure import read_probes
from jaxattn.runs.train import plan
from jaxattn.runtime.compiling import pinned_numerics
from jaxattn.store.locks import writing
from jaxattn.store.shards import Shard

SHORT = {"train.steps": 12, "checkpoint.every": 6, "evaluate.probes": []}
SWEEPS = {
    "groups": SHORT | {"sweep.model.position.base": [1, 3, 10, 30, 100]},
    "split": SHORT | {"train.batch_shards": 4, "model.dropout": 0.1},
}
ON_DEVICES = """
import json, sys, jaxattn
from jaxattn.runtime.compiling import Compiled

call, used = Compiled.__call__, set()

def watched(self, device, *arguments):
    result = call(self, device, *arguments)
    if hasattr(arguments[1:] and arguments[1], "opt_state"):
        devices = next(iter(result[0].params.values())).sharding.device_set
        used.add(tuple(sorted(one.id for one in devices)))
    return result

Compiled.__call__, places = watched, {}
for name, overrides in json.loads(sys.argv[3]).items():
    used.clear()
    jaxattn.train(sys.argv[1], overrides, f"{sys.argv[2]}/{name}", progress=False)
    places[name] = sorted(used)
print(json.dumps(places))
"""


@pytest.mark.slow
@pytest.mark.bits
@pytest.mark.skipif(
    "not config.getoption('--optimised')", reason="The tests' compiler rounds otherwise."
)
@pytest.mark.thorough
def test_more_devices_share_the_work_and_change_no_bit(tmp_path):
    for devices, groups, teams in [(2, 2, [[0, 1]]), (8, 3, [[0, 1, 2, 3], [4, 5, 6, 7]])]:
        env, out = {"JAX_NUM_CPU_DEVICES": str(devices)}, tmp_path / str(devices)
        done = python("-c", ON_DEVICES, SMALL, out, json.dumps(SWEEPS), env=env)
        assert done.returncode == 0, done.stderr
        places = json.loads(done.stdout)
        assert all([one] in places["groups"] for one in range(groups)) and places["split"] == teams

    def on_each(name):
        several = [jaxattn.open_run(tmp_path / devices / name) for devices in "28"]
        return train(tmp_path / name, SWEEPS[name]), *several

    one, two, eight = on_each("groups")
    # Step 9 is not stored, so this one device recomputes what several have trained.
    assert_same_run(two, one, [9, 12])
    assert_same_run(eight, one, [9, 12])

    one, two, eight = on_each("split")
    assert_same_run(two, eight, [6, 12])
    # XLA simplifies a program for one device differently: it turns some quotients into products.
    close = partial(np.testing.assert_allclose, atol=1e-6)
    for step in (9, 12):
        jax.tree.map(close, two.params(step, 2, exact=False), one.params(step, 2))


@pytest.mark.slow
def test_a_split_batch_gives_the_gradients_of_the_whole(run, tmp_path):
    split = train(tmp_path, SHORT | {"train.batch_shards": 4})
    assert split.settings["train"]["batch_shards"] == 4
    for name in ("train_loss", "gradient_norm"):
        whole = run.training_log[name].sel(step=slice(12))
        np.testing.assert_allclose(split.training_log[name], whole, rtol=1e-4)
    with pytest.raises(InputError, match=r"batch_shards \(3\) must divide batch \(16\)"):
        train(tmp_path / "odd", {"train.batch_shards": 3})


@pytest.mark.slow
def test_bfloat16_trains_to_nearly_the_same_loss(run, tmp_path):
    rounded = train(tmp_path, SHORT | {"train.precision": "bfloat16"})
    gap = abs(rounded.training_log.train_loss - run.training_log.train_loss).max()
    assert 1e-5 < gap < 0.02
    assert {array.dtype.name for array in jax.tree.leaves(rounded.params(12, 0))} == {"float32"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "changes", "probes"),
    [
        (
            "binding",
            {"model.layers": 1, "train.precision": "bfloat16", "train.batch_shards": 2},
            "accuracy scores plane_scores patch ablate subspace linear_probe patterns induction "
            "previous_token discrepancy queries_and_keys weight_norms circuit logit_lens "
            "head_weights",
        ),
        ("copy", {}, "labels"),
        ("pairs", {}, "pair_solution"),
    ],
)
def test_training_and_probes_lower_for_cuda_and_tpu(preset, changes, probes, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    group = plan(preset, changes, tmp_path).groups[0]
    functions = (
        group.programs.initialise(group.size),
        group.programs.advance(group.size),
        *group.probe_programs(read_probes(probes.split())),
    )
    for compiled in functions:
        with pinned_numerics():
            exported = jax.export.export(compiled.function, platforms=["cuda", "tpu"])(
                *compiled.arguments
            )
        text = exported.mlir_module()
        assert exported.platforms == ("cuda", "tpu") and "stablehlo" in text
        assert not any(word in text for word in ("lapack", "callback", "LayoutConstraint"))


@pytest.mark.slow
def test_shards_that_start_together_make_one_run(run, tmp_path):
    commands = [
        ("-m", "jaxattn", "run", SMALL, "--out", tmp_path, "--shard", f"{n}/2") for n in (1, 2)
    ]
    for process in [start(*command) for command in commands]:
        with process:
            out, err = process.communicate(timeout=300)
        assert process.returncode == 0 and "is done" in out, err
    assert_same_run(jaxattn.open_run(tmp_path), run, [0, 137, 300])


@pytest.mark.slow
def test_a_shard_trains_its_own_groups_beside_others_and_cannot_change_the_run(run, tmp_path):
    with writing(tmp_path, Shard(0, 2)), pytest.raises(StorageError, match="Another process"):
        train(tmp_path, shard="0/2")
    partial = train(tmp_path, shard="1/2")
    assert [timeline.outcome == "pending" for timeline in partial.phases()] == [True, True, False]
    assert_same_bits(partial.params(300, 2), run.params(300, 2))

    with writing(tmp_path, Shard(0, 2)):
        (theirs := tmp_path / "groups" / "0" / ".partial-block").mkdir(parents=True)
        before = digests(tmp_path)
        for changes, shard in [({}, None), ({}, "1/3"), ({"train.steps": 400}, "1/2")]:
            with pytest.raises(StorageError, match="Another process"):
                train(tmp_path, changes, shard=shard)
        train(tmp_path, shard="1/2")
        assert theirs.exists() and digests(tmp_path) == before
    assert_same_run(train(tmp_path), run, [300])
    assert not theirs.exists()


@pytest.mark.parametrize("text", ["2", "3/2", "0/0", "-1/2", "a/b", "1/5000", ""])
def test_a_bad_shard_is_refused(text, tmp_path):
    with pytest.raises(InputError, match="I/N, as in 0/4"):
        train(tmp_path / "run", shard=text)


@pytest.fixture
def sbatch(tmp_path, monkeypatch):
    """A stand-in that keeps the script, or refuses it. scripts/checks/slurm uses the real one."""
    (folder := tmp_path / "bin").mkdir()
    refusal = 'grep -q nowhere "$1" && { echo "invalid partition" >&2; exit 1; }'
    for name in ("sbatch", "srun"):
        script = f'#!/bin/sh\n{refusal}\ncp "$1" {folder}/script\necho "Submitted batch job 7"\n'
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=":")
    return folder / "script"


def test_submitting_writes_an_array_job_in_which_text_stays_text(sbatch, tmp_path):
    options = {"jobs": 8, "time": "30", "cpus_per_task": 2, "comment": "$(touch x) y"}
    queued = jaxattn.submit(SMALL, out=tmp_path / "my run", slurm=options)
    assert (queued.job, queued.jobs, queued.members) == ("7", 2, 3)
    lines = sbatch.read_text().splitlines()
    for flag in ("array=0-1%2", "time=30", "cpus-per-task=2", "comment='$(touch x) y'", "requeue"):
        assert f"#SBATCH --{flag}" in lines
    assert subprocess.run(["bash", "-n", sbatch]).returncode == 0 and not queued.out.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "an hour"}, "time"),
        ({"jobs": 0}, "jobs"),
        ({"nodes": 2}, "raise jobs"),
        ({"comment": "a\nrm x"}, "one-line value"),
        ({"partition": "nowhere"}, "Slurm refused the job: invalid partition"),
    ],
)
def test_bad_slurm_options_are_refused(sbatch, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        jaxattn.submit(SMALL, out=tmp_path / "run", slurm=options)
    assert not sbatch.exists()


ON_SOME_CORES = """
import os, sys
cores, threads, steps, out = sys.argv[1:]
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(cores)])
if threads:
    os.environ["PJRT_NPROC"] = threads
import jaxattn
settings = {
    "task": {"name": "index", "length": 100},
    "model": {"layers": 2, "width": 32},
    "train": {"batch": 64, "warmup_steps": 0, "schedule": "constant"},
    "evaluate": {"examples": 8, "probes": [], "locate": False},
    "checkpoint": {"every": 4},
}
if steps == "replay":
    jaxattn.open_run(out).params(1, exact=True)
else:
    jaxattn.train(settings, {"train.steps": int(steps)}, out, progress=False)
assert os.environ.get("PJRT_NPROC", "") == threads
"""


@pytest.mark.slow
@pytest.mark.bits
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="It needs two cores.")
def test_a_run_keeps_its_bits_on_other_cores(tmp_path):
    def work(name, steps, cores, threads=""):
        done = python("-c", ON_SOME_CORES, cores, threads, steps, tmp_path / name)
        assert done.returncode == 0, done.stderr

    def bits(name):
        return jaxattn.open_run(tmp_path / name).params(4)

    work("whole", steps=4, cores=2, threads=16)  # As a machine with 16 cores trains it.
    work("moved", steps=2, cores=2, threads=16)
    work("moved", steps=4, cores=1)
    work("moved", steps="replay", cores=2)
    assert_same_bits(bits("moved"), bits("whole"))

    work("one", steps=4, cores=1)
    work("two", steps=4, cores=2)
    assert_same_bits(bits("one"), bits("two"))
    with pytest.raises(AssertionError):  # So this model does show the number of threads.
        assert_same_bits(bits("two"), bits("whole"))
