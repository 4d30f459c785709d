"""A process may compile any number of programs, though Linux limits its memory maps."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.runtime import loaded
from jaxattn.runtime.compiling import Compiled

START = np.eye(4, dtype=np.float32)


def many_kernels(scale):
    def function(x):
        for power in range(12):
            x = jnp.tanh(x @ x * scale) ** (power % 3 + 1) + jnp.eye(4) / (power + 1)
        return x

    return Compiled(function, START, effort="small")


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has the limit.")
def test_old_programs_give_up_their_maps_and_come_back_the_same(monkeypatch):
    monkeypatch.setattr(loaded, "_LAST_USED", loaded.WeakKeyDictionary())
    device = jax.devices("cpu")[0]
    programs = [many_kernels(1 / (index + 1)) for index in range(14)]
    first = programs[0](device, START)
    loaded.gc.collect()
    before = loaded.share_of_maps()
    for program in programs[1:5]:
        program(device, START)
    of_four = loaded.share_of_maps() - before
    assert of_four > 0

    monkeypatch.setattr(loaded, "_MOST_SHARE", before + of_four)
    in_use = programs[1].executable(device)
    for program in programs[5:]:
        program(device, START)
        assert programs[1].executable(device) is in_use
    assert loaded.share_of_maps() < before + 2 * of_four  # All would take over three times that.
    np.testing.assert_array_equal(programs[0](device, START), first)


def test_room_is_made_for_a_program_whose_shapes_were_read_long_before(monkeypatch):
    program = Compiled(lambda x: x + 1, np.float32(0))
    program.result_shapes()
    calls = []
    monkeypatch.setattr(loaded, "make_room", lambda: calls.append("room"))
    program.executable(jax.devices()[0])
    assert calls == ["room"]
