import gc
import inspect
import os
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import jaxtyping
import pytest
from hypothesis import settings

from jaxattn.runtime.machine import PROGRAM_CACHE

OWN_CODE = Path(__file__).parent.parent / "scripts" / "examples" / "own_code"
sys.path.insert(0, str(OWN_CODE))

jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(100_000)  # By default, collecting takes a tenth of the time of tracing.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--optimised", action="store_true", help="Compile as for a user: slower.")


def pytest_configure(config):
    # Most of the time goes into compiling the same few tiny programs, here and in subprocesses.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="jaxattn-tests-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = "-1"  # Else commands keep a cache apart.
    is_optimised = config.getoption("--optimised")
    # The older emitters compile a fifth faster. XLA aborts at a flag that it no longer knows.
    if not is_optimised and jax.__version_info__ < (0, 11):
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
    if not is_optimised:  # There, bits must survive compiling again.
        os.environ[PROGRAM_CACHE] = f"{os.environ['JAX_COMPILATION_CACHE_DIR']}/programs"
    options = {
        # Many tests are about a CPU's sizes or bits, and the workers would each claim a whole GPU.
        "jax_platforms": os.environ.get("JAX_PLATFORMS") or "cpu",
        "jax_compilation_cache_dir": os.environ["JAX_COMPILATION_CACHE_DIR"],
        "jax_persistent_cache_min_compile_time_secs": 0.1,
        "jax_disable_most_optimizations": not is_optimised,
    }
    for name, value in options.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(scope="session", autouse=True)
def shared_programs(pytestconfig):
    """Runs of one shape share their traced and compiled code, which is most of their cost."""
    from jaxattn.runtime.compiling import Memo
    from jaxattn.training.programs import Programs

    shared, unshared = Memo(), Programs.of
    with pytest.MonkeyPatch.context() as patch:
        if not pytestconfig.getoption("--optimised"):  # There, bits must survive compiling again.
            patch.setattr(Programs, "of", lambda config, _: unshared(config, shared))
        yield unshared


@pytest.fixture(autouse=True)
def own_programs(request, shared_programs):
    """A test traces its own code if it patches something, or is about a release."""
    patches = "monkeypatch" in inspect.signature(request.function).parameters
    with pytest.MonkeyPatch.context() as patch:
        if (
            patches
            or request.node.get_closest_marker("traces")
            or request.path.parent.name == "release"
        ):
            patch.setattr("jaxattn.training.programs.Programs.of", shared_programs)
            patch.setenv(PROGRAM_CACHE, "")
        yield


@pytest.fixture
def unchecked_types(monkeypatch):
    """Users do not have the tests' run-time type checks, which would answer before the product."""
    monkeypatch.setattr(jaxtyping.config, "jaxtyping_disable", True)


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs a `jaxattn` command in an empty folder, and gives its status, output and errors."""
    from jaxattn.cli import main

    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxattn", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_status:
            main()
        return exit_status.value.code, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Three members in two groups, one of them padded. No test may change it."""
    from support import train

    return train(tmp_path_factory.mktemp("shared") / "run")
