"""What training does differently on an accelerator, tried on a CPU that passes for one."""

import json
import re
import socket
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from support import (
    INDEX,
    ROOT,
    SMALL,
    assert_same_run,
    python,
    random_model,
    random_tokens,
    start,
    train,
)

import jaxattn
from jaxattn import probes, theory
from jaxattn.model.kernels import Kernels, OneHotEmbedding
from jaxattn.runs.train import plan
from jaxattn.runtime import cuda
from jaxattn.runtime.compiling import size_in_bytes
from jaxattn.runtime.memory import memory_of
from jaxattn.store import Shard, writing
from jaxattn.training import sizes
from jaxattn.training.chunks import cut_into_chunks, rows_of
from jaxattn.training.loop import train_blocks
from jaxattn.training.plans.hosts import own_gpus
from jaxattn.training.plans.slurm_options import read_slurm_options
from jaxattn.training.sets.held_out import draw_examples


def test_chunks_cover_every_step_once_and_keep_each_wanted_one_in_its_own_row():
    draws = np.random.default_rng(0)
    for _ in range(200):
        first, length, most_steps, block = draws.integers(1, 40, 4)
        most_rows = draws.integers(most_steps) + 1
        is_wanted = draws.random(99) < 0.3
        kept = []
        seen = []
        for steps, wanted in cut_into_chunks(
            first, first + length, most_steps, most_rows, is_wanted.__getitem__, block
        ):
            row_of = rows_of(steps, wanted, most_steps)
            rows = [None] * most_rows
            for step, row in zip(steps, row_of, strict=False):
                rows[row] = step
            assert len(row_of) == most_steps and (steps[:-1] % block).all()
            assert rows[: len(wanted)] == list(wanted)
            kept += list(wanted)
            seen += list(steps)
        assert seen == list(range(first + 1, first + length + 1))
        assert kept == [step for step in seen if is_wanted[step]]


def test_only_the_weights_that_are_stored_or_evaluated_reach_the_host(
    accelerator, monkeypatch, tmp_path
):
    """The training is real. Only JAX's own transfer is watched."""
    settings = {"train.steps": 3000, "checkpoint.every": 1000, "evaluate.every": 500}
    (group,) = plan(INDEX, settings | {"evaluate.probes": []}, tmp_path).groups
    device = jax.devices()[0]
    examples = draw_examples(group.programs, device).as_batch()
    fetched = []
    device_get = jax.device_get

    def watched(tree):
        on_device = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
        fetched.append(size_in_bytes(on_device))
        return device_get(tree)

    monkeypatch.setattr(jax, "device_get", watched)
    blocks = list(train_blocks(group, device, examples, [], threading.Event(), lambda _: None))
    assert [step for block in blocks for step in block.params.steps] == [0, 1000, 2000, 3000]

    # Seven steps are wanted. Each step also logs 17 bytes, and a block has the optimiser's state.
    weights = 7 * group.programs.param_bytes
    rest = 3000 * 17 + len(blocks) * size_in_bytes(group.programs.state.opt_state)
    assert weights + rest <= sum(fetched) < 2 * (weights + rest)
    assert sum(fetched) < 0.01 * 3000 * group.programs.param_bytes
    assert len(fetched) < 30


@pytest.mark.parametrize(("members", "devices"), [(1, 8), (8, 8), (9, 8), (64, 8), (4096, 3)])
def test_every_device_gets_its_share_of_the_members(accelerator, monkeypatch, members, devices):
    monkeypatch.setattr(jax, "local_device_count", lambda: devices)
    counts = sizes.group_sizes(members, 50_000, lambda: 2**24, shards=1)
    assert sum(counts) == members and counts[0] == max(counts) <= min(counts) + 1
    assert len(counts) == min(members, devices) or (members, len(counts), counts[0]) == (
        4096,
        6,
        683,
    )
    assert max(sizes.group_sizes(members, 50_000, lambda: 2**33, shards=1)) <= 2


@pytest.mark.slow
def test_an_accelerators_loop_trains_the_same_run(run, accelerator, monkeypatch, tmp_path):
    wide = train(tmp_path, {"train.steps": 40, "checkpoint.every": 7, "train.group_size": None})
    assert len(json.loads((tmp_path / "run.json").read_text())["groups"]) == 1
    for name in ("train_loss", "gradient_norm"):
        expected = run.training_log[name].sel(step=slice(40))
        np.testing.assert_allclose(wide.training_log[name], expected, rtol=1e-3)
    for step in (14, 17, 40):
        for ours, theirs in zip(
            *(jax.tree.leaves(r.params(step, 2)) for r in (wide, run)), strict=True
        ):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_the_embeddings_gradient_needs_no_scatter():
    table, parts = np.random.default_rng(0).normal(size=(11, 4)), random_tokens()[..., None]

    def gradient(kernels):
        return jax.jit(jax.grad(lambda table: (kernels.embed(table, parts) ** 2).sum()))

    np.testing.assert_allclose(*(gradient(k)(table) for k in (OneHotEmbedding(), Kernels())), 1e-5)
    texts = [gradient(kernels).lower(table).as_text() for kernels in (OneHotEmbedding(), Kernels())]
    assert ["scatter" in text for text in texts] == [False, True]


def precisions(function, *arguments):
    lines = jax.jit(function).lower(*arguments).as_text().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line]
    return {(re.findall(r"precision = \[(\w+)", line) or ["DEFAULT"])[0] for line in products}


def test_direct_calls_pin_float32_whatever_the_default():
    task = jaxattn.tasks.Index(length=4)
    model, examples = theory.index_head(task), task.batch(jax.random.key(0), 8)
    calls = [
        lambda model: jax.grad(lambda model: model(examples).logits.sum())(model),
        lambda model: probes.Scores(shuffles=2).of(model, examples),
        lambda model: probes.PlaneScores().by_shuffle(model, examples),
        lambda model: probes.Ablate()(model, task, examples),
        lambda model: probes.HeadWeights()(model, task, examples),
    ]
    with jax.default_matmul_precision("bfloat16"):
        assert [precisions(call, model) for call in calls] == [{"HIGHEST"}] * len(calls)
        assert precisions(lambda x: x @ x, np.eye(2)) == {"DEFAULT"}


def test_tf32_is_for_the_models_products_in_training(accelerator, monkeypatch, tmp_path):
    group = plan(SMALL, {"train.precision": "tensorfloat32"}, tmp_path).groups[0]
    model = random_model(layers=1)
    for is_training, expected in [(True, {"HIGH", "HIGHEST"}), (False, {"HIGHEST"})]:
        kernels = group.programs.kernels(is_training)
        own = jaxattn.Model(model.architecture, model.signature, model.params, kernels=kernels)
        assert precisions(jax.grad(lambda m: m(random_tokens()).logits.sum()), own) == expected
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with pytest.warns(UserWarning, match="tensorfloat32 has no effect on a CPU"):
        plan(SMALL, {"train.precision": "tensorfloat32"}, tmp_path)


@pytest.mark.parametrize(("name", "value"), [("SLURM_GPUS_ON_NODE", "1"), ("SLURM_JOB_GPUS", "0")])
def test_a_job_that_was_given_a_gpu_and_finds_none_stops(name, value, monkeypatch, tmp_path):
    monkeypatch.setenv(name, value)
    with pytest.raises(jaxattn.JaxattnError, match=f"asked Slurm for a GPU.*unset {name}"):
        train(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_gpu_job_does_not_inherit_the_login_shells_platform(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    for asked in ({"gpus": 1}, {"gres": "gpu"}, {"gres": "tmp:1,gpu:a100:2"}, {"gpus_per_node": 4}):
        assert read_slurm_options(asked).setup == ["unset JAX_PLATFORMS"]
    for asked in ({}, {"gres": "gpu:0"}, {"partition": "gpu"}, {"gpus": 0}):
        assert not read_slurm_options(asked).wants_gpu and not read_slurm_options(asked).setup


def test_a_reader_shares_a_gpu_with_training_and_leaves_it_a_tpu(run, tmp_path):
    (tmp_path / "libtpu.py").touch()
    script = (
        "import os, sys; from jaxattn.cli import startup; startup.start_up();"
        "startup.leave_room_for_training(sys.argv[1]);"
        "print(os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'], os.environ['JAX_PLATFORMS'])"
    )

    def chosen(has_tpu):
        env = {"JAX_PLATFORMS": "", "PYTHONPATH": str(tmp_path) if has_tpu else ""}
        return python("-c", script, run.path, env=env).stdout.split()

    with writing(run.path, Shard(0, 2)):
        assert chosen(has_tpu=True) == ["false", "cpu"]
        assert chosen(has_tpu=False) == ["false"]
    assert chosen(has_tpu=True) == ["false"]


def test_memory_that_another_process_holds_is_not_free(monkeypatch):
    stats = {"bytes_limit": 60, "pool_bytes": 5}
    client = SimpleNamespace(platform_version="PJRT C API\ncuda 13000")
    card = SimpleNamespace(memory_stats=lambda: stats, client=client, local_hardware_id=1)
    monkeypatch.setattr(cuda, "unclaimed_bytes", {0: 75, 1: 15}.get)
    assert memory_of(card) == 20
    card.local_hardware_id = 0
    assert memory_of(card) == 60


def srun(task, tasks, **more):
    return {"SLURM_LOCALID": str(task), "SLURM_GTIDS": ",".join(map(str, range(tasks)))} | more


@pytest.mark.parametrize(
    ("variables", "visible", "expected"),
    [
        (srun(0, 1), 8, [0, 1, 2, 3, 4, 5, 6, 7]),
        (srun(1, 2), 4, [1, 3]),
        (srun(5, 8), 8, [5]),
        (srun(3, 4), 1, [0]),
        (srun(1, 2, SLURM_GPUS_PER_TASK="2"), 2, [0, 1]),
        (srun(0, 1, OMPI_COMM_WORLD_LOCAL_RANK="1", OMPI_COMM_WORLD_LOCAL_SIZE="2"), 4, [1, 3]),
        (srun(0, 1, JAX_LOCAL_DEVICE_IDS="2"), 8, None),
        (srun(0, 1), 0, None),
        ({}, 8, None),
    ],
)
def test_the_tasks_of_a_host_share_all_its_gpus(variables, visible, expected):
    assert own_gpus(variables, visible) == expected


DISTRIBUTED = """
import sys, jax, jaxattn
address, number, settings, *folders = sys.argv[1:]
jax.distributed.initialize(address, 2, int(number), coordinator_bind_address=address)
run = jaxattn.train(settings, out=folders[0])
assert all(timeline.finished for timeline in run.phases())
try:
    jaxattn.train(settings, out=folders[1] + number)
except jaxattn.InputError as error:
    print(error)
"""


@pytest.mark.slow
def test_two_processes_under_jax_distributed_make_one_run(run, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    folders = tmp_path / "shared", tmp_path / "local"
    env = {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    processes = [start("-c", DISTRIBUTED, address, n, SMALL, *folders, env=env) for n in (0, 1)]
    for number, process in enumerate(processes):
        with process:
            out, err = process.communicate(timeout=300)
        assert process.returncode == 0 and f"in process {number} of 2" in err, err
        assert "do not all see one folder" in out
    assert_same_run(jaxattn.open_run(folders[0]), run, [0, 137, 300])


@pytest.mark.peers
def test_the_accelerator_check_runs_small_on_a_cpu():
    done = python(ROOT / "scripts" / "check_accelerator")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["passed"] and found["small"] and found["scores"]["control"] > 0.01
    assert min(found["agreement_with_cpu"][f"{name}_control"] for name in ("loss", "score")) > 0.01
    assert min(found["whole_jobs"]["2"].values()) > 0
    assert found["paper_presets"]["number-paper"]["hours"] > 0
