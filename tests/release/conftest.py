import shutil

import pytest
from offered import HERE


@pytest.fixture
def stored(tmp_path):
    """A copy of the folders that the first release stored."""
    return shutil.copytree(HERE / "first" / "stored", tmp_path / "stored")
