"""Forks in arms, with repeats, chosen heads and grafts."""

import json

import numpy as np
import pytest
from support import Averaging, assert_same_bits, assert_same_run, digests, train_index

import jaxattn
from jaxattn import InputError
from jaxattn.runs.forking.chosen_heads import HeadChoice

pytestmark = pytest.mark.filterwarnings("ignore:Members .* have the same weights")
LEARNT = {  # Each seed learns this by about step 50.
    "task": {"length": 5, "symbols": 5},
    "train": {"steps": 100, "learning_rate": 0.01, "group_size": 2},
    "evaluate": {"examples": 256, "every": 20},
}
TOP = {"probe": "previous_token"}
ARMS = {
    "halted": {"train.learning_rate": 0},
    "nothing": {"train.steering": [{"name": "freeze", "heads": [[0, 1]], "strength": 0}]},
    "frozen": {"train.steering": [{"name": "freeze", "heads": TOP}]},
    "grafted": lambda member: {"graft": {"heads": [[0, member % 2]], "step": 100}},
}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    changes = LEARNT | {"sweep.seed": [0, 1, 2]}
    return train_index(tmp_path_factory.mktemp("arms") / "parent", changes)


def fork_of(parent, out, **options):
    return parent.fork(lambda member: 2 + member, arms=ARMS, out=out, progress=False, **options)


@pytest.fixture(scope="module")
def fork(parent):
    return fork_of(parent, parent.path.with_name("fork"))


def member_of(fork, parent, arm):
    return fork.members.index({"parent": parent, "arm": arm, "seed": parent})


def test_a_planted_cause_is_found_and_an_arm_that_changes_nothing_has_no_delay(parent, fork):
    table = fork.compare()
    assert table.arm.values.tolist() == ["control", *ARMS]
    halted, nothing = table.sel(arm="halted"), table.sel(arm="nothing")
    assert (halted.verdict, halted.censored, halted.pairs, halted.high) == ("later", 3, 3, np.inf)
    assert (nothing.delay, nothing.low, nothing.high, nothing.verdict) == (0, 0, 0, "same")
    assert table.value_by_pair[0].values.tolist() == [t.transition_step for t in parent.phases()]
    assert fork.compare("loss").verdict.sel(arm="halted") == "higher"
    assert fork.transitions().members.values.tolist() == [3] * 5


def test_all_arms_share_one_compilation(fork):
    configs = [jaxattn.Config(**fork.member_settings(n)) for n in range(len(fork.members))]
    assert len({config.compile_key() for config in configs}) == 1


def test_each_parent_has_its_own_step_and_its_own_top_head(parent, fork):
    scores = parent.replay("previous_token", [100]).previous_token
    for seed in range(3):
        (frozen,) = fork.phases()[member_of(fork, seed, "frozen")].interventions
        top = scores.sel(member=seed).values.argmax()
        assert (frozen.name, frozen.start) == (f"freeze L0H{top}", 2 + seed)


def test_a_graft_takes_the_chosen_head_and_nothing_else(parent, fork):
    expected, donor = parent.params(3, 1), parent.params(100, 1)
    own, theirs = (one["layer_0"]["attention"] for one in (expected, donor))
    for part in ("query", "key", "value"):
        own[part]["kernel"][:, 8:] = theirs[part]["kernel"][:, 8:]
    own["output"]["kernel"][8:] = theirs["output"]["kernel"][8:]
    assert_same_bits(fork.params(3, member_of(fork, 1, "grafted")), expected)


@pytest.mark.slow
def test_a_graft_of_everything_goes_on_as_its_donor_even_if_the_optimiser_keeps_weights(tmp_path):
    changes = {"train.optimizer": Averaging, "sweep.seed": [0, 1], "data_seed": 0}
    run = train_index(tmp_path / "run", changes)
    arms = {"all": {"graft": {"weights": list(run.params(0, 0)), "member": 1}}}
    fork = run.fork(5, arms=arms, members=[0], out=tmp_path / "fork", progress=False)
    assert_same_bits(fork.params(20, 1), run.params(20, 1))


def test_a_placebo_is_the_least_active_other_head_of_the_same_layer():
    results = np.array([[0.9, -0.5, 0.1], [0.0, 0.8, 0.3]])
    assert HeadChoice(probe="patch", top=2).among(results) == [[0, 0], [1, 1]]
    assert HeadChoice(probe="patch", top=2, placebo=True).among(results) == [[0, 2], [1, 0]]
    assert HeadChoice(probe="patch", layer=1).among(results) == [[1, 1]]
    with pytest.raises(InputError, match="no head left"):
        HeadChoice(probe="patch", top=3, placebo=True).among(results)


@pytest.mark.slow
def test_it_shards_and_resumes_like_any_run(parent, fork, tmp_path):
    fork_of(parent, tmp_path, shard="1/2")
    with pytest.raises(InputError, match="no step saved"):
        jaxattn.open_run(tmp_path).compare()
    assert_same_run(fork_of(parent, tmp_path), fork, [4, 100])
    before = digests(tmp_path / "groups")
    fork_of(parent, tmp_path)
    assert digests(tmp_path / "groups") == before
    other = ARMS | {"grafted": {"graft": {"heads": [[0, 0]], "step": 50}}}
    with pytest.raises(InputError, match="graft was"):
        parent.fork(lambda member: 2 + member, arms=other, out=tmp_path, progress=False)


@pytest.mark.slow
def test_repeats_have_fresh_batches_that_their_arms_share(parent, tmp_path):
    arms = {"rate": {"sweep.train.learning_rate": [0, 0.1]}}
    options = {"arms": arms, "members": [0], "out": tmp_path, "progress": False}
    parent.fork("transition_step-2", repeats=2, **options)
    fork = parent.fork("transition_step-2", repeats=3, **options)
    assert fork.steps[0] == parent.phases()[0].transition_step - 2
    batches = {}
    for member, labels in enumerate(fork.members):
        batches.setdefault(fork.batch(90, member).tokens.tobytes(), []).append(labels["repeat"])
    assert sorted(batches.values()) == [[0] * 3, [1] * 3, [2] * 3]
    assert parent.batch(90, 0).tokens.tobytes() not in batches
    table = fork.compare()
    assert table.arm[1] == "rate, learning_rate 0" and "that one model" in table.about


@pytest.mark.slow
def test_a_bias_that_is_planted_in_half_of_identical_parents_is_dated(tmp_path):
    changes = LEARNT | {
        "train.steering": [{"name": "bias", "heads": [[0, 0], [0, 1]], "offset": 1, "start": 10}],
        "sweep": {"train.steering.0.strength": [0, 8], "train.steering.0.stop": [60, 61, 62]},
    }
    run = train_index(tmp_path / "run", changes)
    unsteered = {"train.steering": []}
    fork = run.fork([10, 40], unsteered, repeats=3, out=tmp_path / "fork", progress=False)
    before, after = (fork.compare().sel(arm="control", fork_step=step) for step in (10, 40))
    assert before.decided_low == 0 and before.decided_share < 0.4
    assert after.decided_low > 0.5


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"arms": {"control": {"seed": 3}}}, "is added for you"),
        ({"arms": [{"seed": 3}]}, "needs a name"),
        ({"arms": {"a": {"train.learning_rat": 1}}}, "Arm a: .*learning_rate"),
        ({"arms": {"a": {"graft": {"heads": [[0, 0]]}}}}, "name the step or the member"),
        ({"arms": {"a": {"graft": {"heads": [[4, 0]], "step": 9}}}}, "no head"),
        ({"arms": {"a": {"graft": {"weights": ["token"], "step": 9}}}}, "Did you mean 'tokens'"),
        ({"arms": {"a": {"model.frozen_heads": {"prob": "patch"}}}}, "frozen_heads of member 0"),
        ({"arms": {"a": {"seed": 1}}, "overrides": {"sweep.seed": [4]}}, "all arms sweep"),
        ({"repeats": 0}, "repeats must be"),
        ({"repeats": 2000}, "over 4,096 members"),
        ({"repeats": 2, "overrides": {"train.fixed_batch": True}}, "same one at every step"),
        ({"step": "memorised_end"}, "Member 0 has no memorised_end"),
        ({"step": "transition_step+500"}, "Give a nearer one"),
        ({"step": "soon"}, "is no step"),
        ({"step": {0: 5}}, "leave out member 1"),
    ],
)
def test_bad_requests_are_refused_and_leave_no_folder(
    parent, tmp_path, request_, message, unchecked_types
):
    with pytest.raises(InputError, match=message):
        parent.fork(**{"step": 5} | request_, out=tmp_path / "fork", progress=False)
    assert not (tmp_path / "fork").exists()


@pytest.mark.slow
def test_the_commands(parent, command, tmp_path):
    (tmp_path / "arms.yaml").write_text(
        "step: {0: 2, 1: transition_step-30, 2: 4}\nrepeats: 2\n"
        "arms:\n  =halted: {train.learning_rate: 0}\n"
    )
    status, out, _ = command(
        "fork", parent.path, "--arms", "arms.yaml", "--out", "f", "--no-report"
    )
    assert status == 0 and "or more" in out and "decided share" in out
    assert (tmp_path / "f" / "comparison.png").exists()
    found = json.loads(command("compare", "f", "--json", "--out", "c.csv")[1])
    assert (found["verdict"], found["high"]) == (["same", "later"], [0, None])
    assert "'=halted" in (tmp_path / "c.csv").read_text()
    options = "--result", "loss", "--control", "arm==halted", "--figure", "loss.png"
    assert "lower" in command("compare", "f", *options)[1]
    assert "nearest step" in command("compare", "f", "--result", "loss", "--step", 33)[2]
    assert command("fork", parent.path, "--out", "g")[0] == 2
