import shutil

import pytest
import recipes


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    """Copies what a release stored into a folder, which becomes the working directory."""

    def copy(release):
        folder = shutil.copytree(recipes.HERE / release / "stored", tmp_path / release)
        monkeypatch.chdir(folder)
        return folder

    return copy
