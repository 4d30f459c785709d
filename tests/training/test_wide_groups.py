"""On an accelerator, work follows the members that are asked for, and not their group's width."""

import json
from collections import Counter

import jax
import pytest
from support import INDEX

import jaxattn
from jaxattn.runs.train import plan
from jaxattn.runtime.compiling import size_in_bytes
from jaxattn.store import blocks
from jaxattn.training import chunks, sizes
from jaxattn.training.group import Group
from jaxattn.training.plans import disk_speed, resources
from jaxattn.training.snapshots import rows_per_call

MEMBERS = 24
WIDE = {"train.group_size": None, "train.steps": 60, "sweep.seed": range(MEMBERS)}


@pytest.fixture
def work(accelerator, monkeypatch):
    """Counts the evaluations that are wanted, those that the device makes, and the steps."""
    counts = Counter()
    apply = Group.apply
    unroll = Group.unroll

    def measure(self, probes, snapshots, *rest):
        width = rows_per_call(self.probe_programs(probes)[0])
        counts["wanted"] += len(snapshots.steps)
        counts["made"] += -(-len(snapshots.steps) // width) * width
        return apply(self, probes, snapshots, *rest)

    def train(self, device, state, start, end, *rest, **named):
        counts["steps"] += self.size * (end - start)
        return unroll(self, device, state, start, end, *rest, **named)

    monkeypatch.setattr(sizes, "_MOST_MEASURED_AT_ONCE", 8)
    monkeypatch.setattr(Group, "apply", measure)
    monkeypatch.setattr(Group, "unroll", train)
    return counts


@pytest.mark.slow
def test_locating_replaying_and_forking_do_the_work_that_is_asked_for(work, tmp_path):
    settings = WIDE | {"checkpoint.every": 30, "evaluate.locate": False}
    run = jaxattn.train(INDEX, settings, tmp_path / "run", progress=False)
    assert work == {"wanted": 7 * MEMBERS, "made": 7 * MEMBERS, "steps": 60 * MEMBERS}

    work.clear()
    timelines = run.phases(systematic=0.89)
    assert work["wanted"] > 9 * MEMBERS and work["made"] < work["wanted"] + 3 * 8
    assert work["steps"] <= 3 * 60 * MEMBERS
    solved = [one for one in timelines if one.transition_step]
    assert len({one.transition_step for one in solved}) > 4
    accuracy = run.replay("accuracy", run.steps).hard_accuracy
    for one in solved:
        own = accuracy.sel(member=one.member)
        assert own.sel(step=one.transition_step - 1) < 0.89 <= own.sel(step=one.transition_step)

    work.clear()
    run.replay("accuracy", [30], [5])
    assert work == {"wanted": 1, "made": 8}

    work.clear()
    run.fork(60, {"train.steps": 70}, members=[5], out=tmp_path / "fork", progress=False)
    assert work["steps"] == 10 and work["made"] == work["wanted"]


@pytest.mark.parametrize("every", [1, 20])
def test_members_that_want_other_steps_get_their_own_weights_and_no_more(
    every, accelerator, monkeypatch, tmp_path
):
    settings = {"train.steps": 20, "checkpoint.every": every, "evaluate.locate": False}
    history = jaxattn.train(INDEX, WIDE | settings, tmp_path, progress=False)._history()
    group = history.group(0)
    device = jax.devices()[0]
    first = group.initial_state(device)
    (whole,) = group.unroll(device, first, 0, 20)
    wanted = {member: [1 + member % 19] for member in range(MEMBERS)} | {3: [4, 9, 20]}
    pairs = sorted((step, member) for member in wanted for step in wanted[member])
    moved = []

    def watch(owner, name):
        function = getattr(owner, name)

        def watched(*arguments):
            result = function(*arguments)
            moved.append(size_in_bytes(result))
            return result

        monkeypatch.setattr(owner, name, watched)

    watch(chunks, "_picks")
    watch(blocks, "read_slices")
    monkeypatch.setattr(blocks.Block, "state", lambda _: first)  # Recomputing needs all of it.
    found = []
    for snapshots in history.weights(wanted, device):
        for row, (step, member) in enumerate(zip(snapshots.steps, snapshots.members, strict=True)):
            found.append((step, member))
            for name, trained in whole.params.values.items():
                assert (snapshots.params[name][row] == trained[step - 1, member]).all()
    assert sorted(found) == pairs
    # All members at those steps would be 18 times as much.
    assert 1 <= sum(moved) / (len(pairs) * group.programs.param_bytes) < 3


def extended_widths(folder, first, then):
    begun = plan(INDEX, WIDE | {"sweep.seed": range(first)}, folder)
    begun.folder.write_manifest(begun.manifest)
    return [group.size for group in plan(INDEX, WIDE | {"sweep.seed": range(then)}, folder).groups]


def test_added_members_get_the_width_that_suits_them(accelerator, tmp_path):
    assert extended_widths(tmp_path / "wider", 1, 200) == [1, 199]
    assert extended_widths(tmp_path / "narrower", 200, 202) == [200, 2]


def test_a_cpu_keeps_its_own_widths_and_not_those_of_an_accelerator(tmp_path):
    assert extended_widths(tmp_path, 4, 5) == [2, 2, 2]
    manifest = json.loads((tmp_path / "run.json").read_text())
    manifest["groups"] = [{"members": [0, 1, 2, 3], "size": 512}]
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    groups = plan(INDEX, WIDE | {"sweep.seed": range(8)}, tmp_path).groups
    assert [group.size for group in groups] == [512, 2, 2]


def test_a_wide_groups_blocks_are_mostly_weights(accelerator):
    step_bytes = 1024 * 55_000
    assert sizes.block_length(step_bytes, every=1, run_steps=3000) >= 32
    assert sizes.block_length(step_bytes, every=50, run_steps=3000) <= 200


def test_a_dry_run_names_the_checkpoint_interval_that_frees_it_from_the_disk(
    accelerator, monkeypatch, tmp_path
):
    monkeypatch.setattr(disk_speed, "_LEAST_BYTES", 0)
    monkeypatch.setattr(disk_speed, "_TRIAL_BYTES", 2**20)
    settings = {"train.steps": 1000}
    (group,) = plan(INDEX, settings, tmp_path).groups
    device = jax.local_devices()[0]
    assert (
        min(
            *disk_speed.seconds_of(group, device),
            disk_speed._bytes_per_second(group, device, tmp_path),
        )
        > 0
    )
    assert not list(tmp_path.iterdir())

    def bound_at(bytes_per_second):
        monkeypatch.setattr(disk_speed, "seconds_of", lambda *_: (0.01, 0))
        monkeypatch.setattr(disk_speed, "_bytes_per_second", lambda *_: bytes_per_second)
        return disk_speed.disk_bound([group], [device], tmp_path)

    needed = resources.disk_bytes([group])
    assert bound_at(needed / 9) is None
    bound = bound_at(needed / 40)
    assert (round(bound.training_seconds), round(bound.saving_seconds), bound.every) == (10, 40, 5)
    assert "checkpoint.every=5" in bound.describe()
    assert jaxattn.estimate(INDEX, settings, tmp_path).disk_bound == bound
