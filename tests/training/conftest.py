import jax
import pytest

from jaxattn.training import sizes


@pytest.fixture
def accelerator(monkeypatch):
    """The CPU passes for an H100."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(sizes, "device_memory", lambda: 2**35)
