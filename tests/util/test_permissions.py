import os
from pathlib import Path

import pytest

from fewshot_gp._util.permissions import closed_to


@pytest.mark.parametrize(
    ("private", "mode", "destination", "closed"),
    [
        ("home/photos", 0o755, "copy", 0),
        ("home/photos", 0o700, "copy", 0o077),
        ("home/photos", 0o750, "home/copy", 0o007),
        ("home/photos/a.png", 0o600, "copy", 0o077),
        ("home", 0o700, "copy", 0o077),
        ("home", 0o711, "copy", 0),
        ("home", 0o700, "home/copy", 0),
    ],
)
def test_a_copy_is_closed_to_whoever_cannot_reach_the_original(private, mode, destination, closed):
    image = Path("home/photos/a.png")
    image.parent.mkdir(parents=True)
    image.touch()
    for path in (image, *image.parents[:2]):
        path.chmod(0o755)
    Path(private).chmod(mode)
    assert closed_to([image], Path(destination)) == closed


def test_a_copy_in_another_group_is_closed_to_that_group(monkeypatch):
    photos = Path("photos")
    photos.mkdir()
    photos.chmod(0o750)
    monkeypatch.setattr("fewshot_gp._util.permissions._group_of", lambda _: os.getegid() + 1)
    assert closed_to([photos], Path("copy")) == 0o077
