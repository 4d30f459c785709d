"""A program written against any release keeps working. These tests are not to be relaxed."""

import json
import shutil

import offered
import pytest
from offered import breaks, recorded

import jaxattn

RELEASES = "first", "second"


def as_json(value):
    return json.loads(json.dumps(value))


def newly_required(old, new):
    """Arguments, settings and options that an old call would not give."""
    if not isinstance(old, dict) or not isinstance(new, dict):
        return []
    added = {key: new[key] for key in new.keys() - old.keys() if isinstance(new[key], dict)}
    needed = [
        k for k, one in added.items() if one.get("default") == "required" or one.get("required")
    ]
    return needed + [key for name in old for key in newly_required(old[name], new.get(name))]


@pytest.mark.parametrize("part", ["interface", "commands", "presets"])
def test_every_name_argument_setting_flag_and_preset_is_kept(part):
    new = as_json(getattr(offered, part)())
    for old in (recorded(part, release) for release in RELEASES):
        assert breaks(old, new) == []
        assert newly_required(old, new) == []


def test_the_comparison_notices_each_kind_of_break():
    old = recorded("interface")["jaxattn.train"]["arguments"]
    without = {name: old[name] for name in old if name != "shard"}
    assert breaks(old, without) == ["/shard is gone"]
    assert breaks(old, old | {"out": old["overrides"]}) == ["/out/place was 2, is 1"]
    assert breaks(old, old | {"progress": old["tensorboard"]})
    assert newly_required(old, old | {"more": old["settings"]}) == ["more"]
    assert breaks({"rate": 1e-8}, {"rate": 1e-9}) and not breaks(without, old)


@pytest.mark.filterwarnings("ignore:The stored timelines")
def test_probes_sites_and_datasets_keep_their_names(stored):
    assert breaks(recorded("outputs"), offered.outputs(jaxattn.open_run(stored / "sparse"))) == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("release", RELEASES)
def test_every_json_key_is_kept(release, tmp_path):
    stored = shutil.copytree(offered.HERE / release / "stored", tmp_path / "stored")
    assert breaks(recorded("json", release), offered.json_keys(stored)) == []


@pytest.mark.slow
@pytest.mark.parametrize("task", offered.TASKS)
def test_a_key_keeps_its_examples(task):
    assert offered.batches(task) == recorded("batches")[task]


@pytest.mark.slow
@pytest.mark.parametrize("model", offered.MODELS)
def test_a_key_keeps_its_initial_weights(model):
    old, new = recorded("weights")[model], offered.initial_weights(model)
    assert (breaks(old, new, 1e-4), new.keys()) == ([], old.keys())


@pytest.mark.parametrize("name", ["sparse", pytest.param("own_code", marks=pytest.mark.slow)])
def test_a_seed_keeps_its_weights_its_batches_and_its_evaluation_set(name, stored, tmp_path):
    run = offered.repeat(name, tmp_path, offered.STORED_STEPS)
    assert breaks(recorded("runs")[name]["stored"], offered.course(run, [0, 11, 24]), 1e-3) == []
    assert list(run.examples) == list(jaxattn.open_run(stored / name).examples)
