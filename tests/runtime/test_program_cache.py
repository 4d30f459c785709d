"""Programs that are kept by name give the same results, and never stand in for other code."""

import jax
import numpy as np
import pytest
from support import SMALL, python

from jaxattn.probes import Scores
from jaxattn.runs.train import plan
from jaxattn.runtime import program_cache
from jaxattn.runtime.compiling import Compiled
from jaxattn.runtime.machine import PROGRAM_CACHE


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(PROGRAM_CACHE, str(tmp_path))
    return tmp_path


def call(name, traces, factor):
    def function(x):
        traces.append(name)
        return jax.numpy.sin(x).sum() * factor

    return float(Compiled(function, np.ones(3, "f"), name=name)(jax.devices()[0], np.ones(3, "f")))


def test_a_named_program_is_traced_once_and_a_damaged_one_again(folder):
    traces = []
    factor = float(np.random.default_rng().random())  # New to JAX's own cache.
    results = [call(name, traces, factor) for name in ("a", "a", None, None)]
    assert traces == ["a", None, None] and results == pytest.approx([3 * np.sin(1) * factor] * 4)
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-20] + bytes(20))
    assert call("a", traces, factor) == results[0] and len(traces) == 4


def test_a_program_from_jaxs_own_cache_is_not_kept(folder):
    """It would be saved without its machine code, and fail when it is next run."""
    factor = float(np.random.default_rng().random())
    old = jax.config.jax_persistent_cache_min_compile_time_secs
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        assert len({call(name, [], factor) for name in ("a", "b", "b")}) == 1
    finally:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", old)
    assert len(list(folder.iterdir())) == 1


def test_a_full_cache_drops_the_program_unused_longest(folder, monkeypatch):
    factors = np.random.default_rng().random(2).tolist()
    call("a", [], factors[0])
    (first,) = folder.iterdir()
    monkeypatch.setattr(program_cache, "MOST_CACHE_BYTES", 1.5 * first.stat().st_size)
    call("b", [], factors[1])
    assert len(list(folder.iterdir())) == 1 and not first.exists()


def test_names_differ_with_all_that_is_compiled_in_and_own_code_has_none(tmp_path):
    def name(changes, probe=Scores()):  # noqa: B008
        settings = {"task": "index", "model": {"layers": 1}}
        return plan(settings, changes, tmp_path).groups[0].programs.name_of(probe)

    assert name({}) == name({"seed": 3, "train.steps": 5, "model.position.base": 7})
    others = name({"model.norm": "layer"}), name({"task.length": 5}), name({}, Scores(query=-2))
    assert len({name({}), *others}) == 4
    assert name({"model.position": "my_lab:Recency"}) is None
    assert (
        plan(SMALL, {}, tmp_path)
        .groups[0]
        .programs.name_of(type("Own", (Scores,), {"__module__": "own"})())
        is None
    )


def test_the_cache_in_a_users_folder_is_limited_and_leaves_their_own_entries_alone(tmp_path):
    script = (
        "from jaxattn.cli.startup import start_up; start_up(); import jax;"
        "print(jax.config.jax_compilation_cache_max_size, jax.config.jax_compilation_cache_dir)"
    )
    unset = "import os; os.environ.pop('JAX_COMPILATION_CACHE_MAX_SIZE', None);"
    done = python("-c", unset + script, env={"JAX_COMPILATION_CACHE_DIR": str(tmp_path)})
    assert done.stdout.split() == [str(2**30), str(tmp_path / "jax")]
