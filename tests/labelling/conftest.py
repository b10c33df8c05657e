from pathlib import Path

import pytest

from tests import fakes
from tests.labelling.running import Server


@pytest.fixture
def photos():
    """Each image's class is its folder's name."""
    (fakes.make_swatches("photos", 10) / "broken <b>.png").write_bytes(b"no image")
    return Path("photos")


@pytest.fixture
def server(photos, clip_name, monkeypatch):
    """A server that has not been started. It looks at its folder only when a test tells it to."""
    monkeypatch.setattr("fewshot_gp.labelling.session.WATCH_SECONDS", 3600)
    monkeypatch.setattr("fewshot_gp.labelling.label_file.SETTLING_SECONDS", 0)
    server = Server(photos, clip_name)
    yield server
    server.stop()


@pytest.fixture
def page(server):
    """A running server with three classes."""
    return server.start("red", "green", "blue")
