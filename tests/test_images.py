from PIL import Image

from fewshot_gp.images import ImageFormat, read_image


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
