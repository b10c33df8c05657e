import numpy as np
import pytest
from PIL import Image

from fewshot_gp.images import ImageFormat, random_crop, read_image


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (20, 10)).save(tmp_path / "a.jpg", exif=exif)
    assert read_image(tmp_path / "a.jpg").size == (10, 20)


def test_ink_is_one_and_paper_is_zero(tmp_path):
    drawing = Image.new("1", (105, 105), 1)
    drawing.paste(0, (0, 0, 50, 105))
    drawing.save(tmp_path / "a.png")
    pixels = ImageFormat(28, 1.0, ink=True).decode(tmp_path / "a.png")
    assert (pixels.shape, pixels[0, 0, 0], pixels[0, -1, 0]) == ((28, 28, 1), 255, 0)


@pytest.mark.parametrize("size", [(1, 1), (3, 500), (500, 3), (64, 48)])
def test_a_random_crop_stays_inside_any_image(size):
    for seed in range(50):
        crop = random_crop(Image.new("L", size, 200), np.random.default_rng(seed))
        assert (crop.size, crop.getextrema()) == ((min(size), min(size)), (200, 200))
