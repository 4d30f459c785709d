import json

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from jaxattn import Config, InputError
from jaxattn.positions import RoPE
from jaxattn.runs.sources import presets, read_source
from jaxattn.settings import agree
from jaxattn.settings.components import CodePolicy
from jaxattn.settings.files import MAX_FILE_BYTES, read_assignments
from jaxattn.settings.sweep import expand
from jaxattn.tasks import Binding

CLEAN = """\
task: {name: binding, lines: 6}
model:
  position: {name: rope, base: 10000}
train:
  steps: 10000
  learning_rate: 0.001
sweep:
  seed: [0, 1]
"""


def resolve(source, *assignments):
    return expand(Config, read_source(source).written, read_assignments(assignments), CodePolicy())


def resolve_text(tmp_path, content):
    path = tmp_path / "settings.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return resolve(path)


def as_dicts(members):
    return [member.to_dict() for member in members]


AS_SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "no-break spaces": CLEAN.replace(": ", ":\xa0").encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-be"),
    "exponents": CLEAN.replace("0.001", "1e-3").replace("10000", "1e4"),
    "underscores": CLEAN.replace("10000", "10_000"),
    "leading zero": CLEAN.replace("10000", "010000"),
    "quoted": CLEAN.replace("0.001", "'0.001'"),
    "upper case": CLEAN.upper(),
    "dotted": CLEAN.replace("model:\n  position", "model.position").replace(":\n  seed", ".seed"),
    "json with tabs": json.dumps(yaml.safe_load(CLEAN), indent="\t"),
    "aliases": CLEAN.replace("base: 10000", "base: &n 10000").replace(
        "steps: 10000", "<<: {steps: *n}"
    ),
    "empty section": "---\n" + CLEAN + "checkpoint:\n  # every: 5\n",
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_files_as_people_save_them(tmp_path, form):
    members = resolve_text(tmp_path, AS_SAVED[form]).members
    assert as_dicts(members) == as_dicts(resolve_text(tmp_path, CLEAN).members)
    assert members[1].train.steps == 10_000
    assert members[1].train.learning_rate == 1e-3
    assert members[1].seed == 1


BOMB = "a0: &a0 [1, 1, 1, 1]\n" + "".join(
    f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12)
)
BAD_FILES = {
    "line 9: 'train' is given twice": CLEAN + "Train: {batch: 3}\n",
    "train.steps is given twice": CLEAN + "train.steps: 3\n",
    "line 5: YAML does not allow a tab": CLEAN.replace("  steps", "\tsteps"),
    "train.learning_rate: should be a finite number": CLEAN.replace("0.001", "NaN"),
    "train.learning_rate: needs a number.*'.nan'": CLEAN.replace("0.001", ".nan"),
    "train.learning_rate: needs a number.*'0,001'": CLEAN.replace("0.001", "0,001"),
    "train.steps: needs a number.*true": CLEAN.replace("steps: 10000", "steps: true"),
    "tag.*is not supported": "task: !!python/object/apply:os.getcwd []",
    "line 2: not UTF-8": b"task: binding\n# caf\xe9\n",
    "holds no settings": "",
    "Check its aliases": BOMB,
    "expands past": "a: &a [*a]",
    "nests deeper": "a: " + "[" * 5000,
    "bytes. Is it the right file": "#" * (MAX_FILE_BYTES + 1),
    "task is missing": "seed: 1",
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files_name_the_key_or_line(tmp_path, message):
    with pytest.raises(InputError, match=message):
        resolve_text(tmp_path, BAD_FILES[message])


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        ("train.step=3", "Unknown setting 'train.step'. Did you mean 'steps'"),
        ("trian.steps=3", "Did you mean 'train'"),
        ("steps=3", "Did you mean 'train.steps'"),
        ("model.position.bsae=3", "Did you mean 'base'"),
        ("sweep.model.position.bsae=[3]", "Did you mean 'base'"),
        ("model.position.name=ape model.position.base=3", "Unknown setting 'model.position.base'"),
        ("model.position.name=rop", "unknown encoding 'rop'. Did you mean 'rope'"),
        ("train.schedule=cosin", "Did you mean 'cosine'"),
        ("train.steps=1.5", "train.steps: should be a valid integer"),
        ("train.steps=-1", "train.steps: should be greater than or equal to 0"),
        ("seed=[0,1]", "write sweep.seed"),
        ("sweep.seed=3", "needs a list"),
        ("sweep.seed=[]", "needs a list"),
        ("train=3", "is a section"),
        ("model.heads=5", r"heads \(5\) must divide width \(32\)"),
        ("task.depth=9", "cannot exceed lines"),
        ("model.position.base=1e-60", "32-bit"),
        ("train.learning_rate=1e60", "32-bit"),
        ("model.position.base_angle=1", "base and base_angle both set the angles"),
        ("model.position.plane_mask=[1,2]", "model.position.plane_mask.*should be 0 or 1"),
        ("model.position=null", "needs a name.*none"),
        ("model.width=1e10", "too large"),
        ("train.steps", "not KEY=VALUE"),
        ("seed=1 seed=2", "given twice"),
        ("seed=1 sweep.seed=[2,3]", "both set and swept"),
        ("task=nowhere:Mine", "cannot find 'nowhere'"),
        ("task=my_lab:Lagest", "Did you mean 'Largest'"),
        ("task=my_lab:Recency", "must name a subclass of jaxattn.Task"),
        (f"sweep.seed={list(range(2000))}".replace(" ", ""), "8,000 members; the limit is 4,096"),
    ],
)
def test_bad_overrides(assignments, message):
    with pytest.raises(InputError, match=message):
        resolve("binding", *assignments.split())


def test_true_is_no_number_in_python_either():
    with pytest.raises(InputError, match="needs a number, not true"):
        expand(Config, {"task": "binding"}, {"seed": True}, CodePolicy())


def test_a_constructor_gives_the_errors_that_a_file_would():
    with pytest.raises(InputError, match="Binding takes its settings by name"):
        Binding(5)
    with pytest.raises(InputError, match=r"Unknown setting 'line'\. Did you mean 'lines'"):
        Binding(line=5)
    with pytest.raises(InputError, match=r"Unknown setting 'model\.position\.bsae'"):
        Config(task="binding", model={"position": {"bsae": 3}})


def test_setting_a_key_takes_it_out_of_the_sweep():
    sweep = resolve("binding", "model.position.base=7", "sweep.seed=[0,1]")
    assert [(member.model.position.base, member.seed) for member in sweep.members] == [
        (7, 0),
        (7, 1),
    ]
    assert sweep.swept_keys == ["seed"]


def test_keys_that_do_not_apply_are_dropped_and_duplicates_collapse():
    def encodings(preset, assignment):
        members = resolve(preset, assignment).members
        return sorted(member.model.position.name for member in members)

    swept = encodings("binding", "sweep.model.position.name=[rope,ape,rpe]")
    assert swept == ["ape", "rope", "rope", "rope", "rope", "rpe"]
    assert encodings("binding", "model.position=ape") == ["ape"]
    assert encodings("encodings", "model.position=rpe") == ["rpe"]


def test_a_list_of_products():
    sweep = resolve(
        "binding", "sweep=[{model.position.base: [1, 2]}, {model.layers: [5]}]", "sweep.seed=[3]"
    )
    found = [
        (member.model.position.base, member.model.layers, member.seed) for member in sweep.members
    ]
    assert found == [(1, 3, 3), (2, 3, 3), (100, 5, 3)]


def test_swept_sections_never_hide_an_override():
    sections = "sweep.model.position=[{name: rope, base: 10}, {name: ape}]"
    sweep = resolve("binding", sections)
    assert [getattr(member.model.position, "base", None) for member in sweep.members] == [10, None]
    with pytest.raises(InputError, match="inside a swept section"):
        resolve(sweep.settings, "model.position.base=500")


def test_a_key_may_be_dropped_in_one_product_only():
    products = "{model.position: [rope], model.position.base: [1]}"
    products += ", {model.position: [ape], model.position.base: [1, 10]}"
    assert len(resolve("binding", f"sweep=[{products}]").members) == 2


def test_python_objects_are_settings_too():
    config = Config(task=Binding(lines=5), sweep={"model.position": [RoPE(base=3), "ape"]})
    sweep = expand(Config, read_source(config).written, {"sweep.seed": np.arange(2)}, CodePolicy())
    found = [
        (member.task.lines, member.model.position.name, member.seed) for member in sweep.members
    ]
    assert found == [(5, "rope", 0), (5, "rope", 1), (5, "ape", 0), (5, "ape", 1)]


def test_numbers_share_a_compilation_and_shapes_do_not():
    def compilations(*assignments):
        members = resolve("binding", *assignments).members
        return len({member.compile_key() for member in members})

    numbers = ["sweep.seed=[0,1]", "sweep.train.learning_rate=[1,2]", "sweep.train.steps=[5,9]"]
    assert compilations(*numbers) == 1
    assert compilations("sweep.model.layers=[1,2]") == 2


CHANGES = [
    "sweep.seed=[2,1]",
    "sweep.model.position.name=[ape,rope,rpe]",
    "sweep.train.optimizer=[sgd,muon,adamw]",
    "sweep.train.clip_norm=[null,2]",
    "sweep=[{model.layers: [1]}, {train.batch: [4, 5]}]",
    "model.width=16",
]


@given(
    st.sampled_from(["binding", "encodings", "index"]),
    st.sets(st.sampled_from(CHANGES), max_size=3),
)
def test_resolved_settings_give_the_same_members_again(preset, changes):
    sweep = resolve(preset, *sorted(changes))
    again = resolve(json.loads(json.dumps(sweep.settings)))
    assert as_dicts(again.members) == as_dicts(sweep.members)


@pytest.mark.parametrize("name", presets())
def test_every_preset_resolves_and_says_what_it_is(name):
    assert resolve(name).members
    assert presets()[name].startswith("# ")


def test_stored_settings_agree_with_those_that_a_later_release_has_added_to():
    stored = {"evaluate": {"probes": [{"name": "scores", "query": -1}]}}
    for probes, expected in [
        ([{"name": "scores", "query": -1, "shuffles": 8}], True),
        ([{"name": "scores", "query": 3, "shuffles": 8}], False),
        ([], False),
    ]:
        assert agree(stored, {"evaluate": {"probes": probes}}) == expected
