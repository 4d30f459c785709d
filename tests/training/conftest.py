import jax
import pytest

from jaxattn.training import sizing


@pytest.fixture
def accelerator(monkeypatch):
    """The CPU passes for an H100."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(sizing, "device_memory", lambda: 2**35)
