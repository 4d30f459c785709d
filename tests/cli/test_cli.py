import json

import pytest
import xarray as xr
from support import SMALL, python

import jaxattn


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run bindng", "Did you mean 'binding'"),
        ("presets bindng", "Did you mean 'binding'"),
        ("run missing.yaml", "There is no file missing.yaml"),
        ("run binding train.stepz=5", "Did you mean 'steps'"),
        ("run binding model.position.name=rop", "Did you mean 'rope'"),
        ("run binding model.width=6", "Make model.query_key_width"),
        ("run binding model.key_heads=3", "must divide heads"),
        ("run binding evaluate.probes=[scores,scores]", "Two probes both give"),
        ("run binding --shard 5/2", "as in 0/4"),
        ("run binding --shard 0/2 --slurm time=5", "Drop --shard"),
        ("run binding --slurm time=1", "time is in minutes"),
        ("report nowhere", "is not a run"),
        ("phases nowhere", "is not a run"),
    ],
)
def test_bad_input_gets_a_line_and_status_2_and_leaves_nothing(
    command, tmp_path, arguments, message
):
    status, out, err = command(*arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not list(tmp_path.iterdir())


def test_a_printed_preset_is_a_settings_file(command, tmp_path):
    assert "encodings" in command("presets")[1]
    (tmp_path / "mine.yaml").write_text(command("presets", "binding")[1])
    assert jaxattn.runs.sources.read_source("mine.yaml").written["sweep"]


@pytest.mark.slow
def test_json_is_alone_on_standard_output(command, tmp_path):
    dry = json.loads(command("run", SMALL, "train.steps=1e1", "--dry-run", "--json")[1])
    assert not list(tmp_path.iterdir())
    real = json.loads(command("run", SMALL, "train.steps=1e1", "--json")[1])
    assert (dry["members"], dry["settings"]["train"]["steps"]) == (3, 10)
    assert all(dry[key] == real[key] for key in ("settings", "members", "disk_bytes"))


@pytest.mark.slow
def test_commands_on_a_stored_run(command, run, tmp_path):
    replay = "replay", run.path, "--probe", "scores"
    assert command(*replay, "temperature=1", "--steps", "290::5", "--out", "r.nc")[0] == 0
    expected = run.replay({"name": "scores", "temperature": 1}, [290, 295, 300])
    assert xr.load_dataset(tmp_path / "r.nc", engine="h5netcdf").equals(expected)
    for bad in [
        "--steps 5:2",
        "--steps a",
        "--steps 0:9:0",
        "--steps 0:999",
        "--out r.txt",
        "--members 7",
    ]:
        assert command(*replay, *bad.split())[0] == 2
    assert "Did you mean 'scores'" in command("replay", run.path, "--probe", "score")[2]

    _, out, _ = command("phases", run.path, "systematic=0.6", "--json", "--out", "p.csv")
    lenient = json.loads(out)
    assert lenient[2]["transition_step"] == run.phases(systematic=0.6)[2].transition_step
    assert f"transition_step,{lenient[2]['transition_step']}" in (tmp_path / "p.csv").read_text()
    assert command("metrics", run.path, "--out", "m.csv")[0] == 0
    assert command("transitions", run.path, "--out", "t.nc")[0] == 0

    changes = ["sweep.seed=[0,1]", "checkpoint.every=50"]
    _, out, _ = command("fork", run.path, "--step", "290", *changes, "--out", "f", "--members", "2")
    assert "is a fork of member 2" in out and "2 seeds" in out
    assert command("store", "f", "--steps", "291:294")[0] == 0
    assert len(list(tmp_path.glob("f/groups/0/*kept*"))) == 1


def test_quick_commands_and_the_import_leave_jax_unloaded(run):
    script = """
import atexit, sys
atexit.register(lambda: print("jax" in sys.modules))
from jaxattn.cli import main
main()
"""
    for arguments in (["--help"], ["--version"], ["presets"], ["phases", run.path]):
        done = python("-c", script, *arguments)
        assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "False")


def test_every_public_name_loads():
    assert all(getattr(jaxattn, name) is not None for name in jaxattn.__all__)


@pytest.mark.slow
def test_a_second_command_reuses_the_compilation(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    arguments = "-m", "jaxattn", "run", SMALL, "evaluate.probes=[]", "--dry-run"
    env = {"XDG_CACHE_HOME": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    hit = "cache hit for 'jit_for_member'"
    assert [hit in python(*arguments, env=env).stderr for _ in range(2)] == [False, True]
