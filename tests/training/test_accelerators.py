"""What training does differently on an accelerator, tried on a CPU that passes for one."""

import json
import re
import socket
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from support import ROOT, SMALL, assert_same_run, python, random_model, random_tokens, start, train

import jaxattn
from jaxattn import probes, theory
from jaxattn.model.kernels import Kernels, OneHotEmbedding
from jaxattn.runs.submit import read_slurm_options
from jaxattn.runs.train import plan
from jaxattn.runtime import cuda
from jaxattn.runtime.compiling import Compiled, size_in_bytes
from jaxattn.runtime.memory import memory_of
from jaxattn.store import Shard, writing
from jaxattn.training import group as groups
from jaxattn.training import sizes
from jaxattn.training.chunks import cuts
from jaxattn.training.loop import train_blocks
from jaxattn.training.plans.hosts import own_gpus


def test_chunks_cover_every_step_once_and_keep_each_wanted_one_in_its_own_row():
    draws = np.random.default_rng(0)
    for _ in range(200):
        start_at, length, steps, block = draws.integers(1, 40, 4)
        size, is_wanted = (
            sizes.ChunkSize(steps, draws.integers(steps) + 1),
            draws.random(99) < 0.3,
        )
        kept, seen = [], []
        for cut in cuts(start_at, start_at + length, size, is_wanted.__getitem__, block):
            rows = [None] * size.rows
            for step, row in zip(cut.steps, cut.row_of, strict=False):
                rows[row] = step
            assert len(cut.row_of) == size.steps and (cut.steps[:-1] % block).all()
            assert rows[: len(cut.wanted)] == list(cut.wanted)
            kept, seen = [*kept, *cut.wanted], [*seen, *cut.steps]
        assert seen == list(range(start_at + 1, start_at + length + 1))
        assert kept == [step for step in seen if is_wanted[step]]


def test_at_paper_size_transfers_and_waits_follow_the_checkpoints(
    accelerator, monkeypatch, tmp_path
):
    """The loop is the real one. The device is a stand-in whose arrays take no memory."""
    events = []

    def blank(shapes):
        return jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), shapes)

    def call(program, device, numbers, *rest):
        events.append(("dispatch", 0))
        if not rest:
            return blank(
                jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), state)
            )
        rows = {name: array[:, None] for name, array in rest[0].params.items()}
        return rest[0], rows, {"checksum": np.zeros((1, len(rest[3])), "uint32")}

    def fetch(tree):
        events.append(("wait", size_in_bytes(tree)))
        return tree

    def evaluate(self, device, probes, params, examples):
        return groups.Table.join([])

    monkeypatch.setattr(Compiled, "__call__", call)
    monkeypatch.setattr(jax, "device_get", fetch)
    monkeypatch.setattr(groups.Group, "measure", evaluate)
    monkeypatch.setattr(groups.Table, "join", lambda tables: None)
    monkeypatch.setattr("jaxattn.training.loop._Weights.add", lambda *_: None)
    monkeypatch.setattr(groups.Table, "select", lambda table, rows: table)

    (group,) = plan("binding-paper", {}, tmp_path).groups
    state, config = group.programs.state, group.config
    never = SimpleNamespace(is_set=lambda: False)
    blocks = sum(1 for _ in train_blocks(group, jax.devices()[0], None, never, lambda _: None))
    stored = {*range(0, config.train.steps, config.checkpoint.every), config.train.steps}
    wanted = stored | set(config.evaluate.steps(0, config.train.steps))
    assert (config.train.steps, blocks, len(stored)) == (105_400, 107, 107) and len(wanted) < 200

    waits = [size for kind, size in events if kind == "wait"]
    least = len(wanted) * group.programs.param_bytes + blocks * group.programs.opt_state_bytes
    assert len(waits) <= len(wanted) + blocks + 2 and least <= sum(waits) < 1.02 * least
    # Whenever the host waits for a chunk, the device has been given the next.
    kinds = "".join(kind[0] for kind, _ in events)
    assert re.fullmatch(r"dw+d(dw+)+", kinds) and kinds.count("d") == len(wanted)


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
