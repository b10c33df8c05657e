import json
import shutil
from pathlib import Path

import pytest

from tests.released import world


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    shutil.unpack_archive(world.ARCHIVE, folder := tmp_path_factory.mktemp("released"))
    return folder


@pytest.fixture
def stored(unpacked):
    """Copies what the release stored into the working folder, and gives what that release made of it."""
    shutil.copytree(unpacked, Path(), dirs_exist_ok=True)
    with world.own_parts():
        yield json.loads(Path("expected.json").read_text())
