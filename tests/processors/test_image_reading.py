import numpy as np
import pytest
from PIL import Image

from leanvlm.processors.image_reading import read_image


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("L", (4, 2), 90), "grey.png", (90, 90, 90)),
        (Image.new("1", (4, 2), 1), "bilevel.png", (255, 255, 255)),
        (Image.new("RGB", (4, 2), (255, 0, 0)).convert("P"), "palette.gif", (255, 0, 0)),
        (Image.new("CMYK", (4, 2), (0, 255, 255, 0)), "print.tiff", (255, 0, 0)),
        (Image.new("RGBA", (4, 2), (0, 0, 0, 0)), "clear.png", (255, 255, 255)),
        (Image.new("LA", (4, 2), (0, 51)), "faint.png", (204, 204, 204)),
        (Image.fromarray(np.full((2, 4), 90 * 257, np.uint16)), "deep.png", (90, 90, 90)),
        (Image.fromarray(np.full((2, 4), 255, np.uint16)), "dark.png", (1, 1, 1)),
        (Image.new("F", (4, 2), 0.2), "float.tiff", (51, 51, 51)),
        (Image.new("RGB", (4, 2), (1, 2, 3)), "größe 1.PNG", (1, 2, 3)),
    ],
)
def test_modes(tmp_path, image, name, colour):
    image.save(tmp_path / name)
    assert read_image(tmp_path / name).getcolors() == [(8, colour)]


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (64, 32)).save(tmp_path / "turned.jpg", exif=exif)
    assert read_image(tmp_path / "turned.jpg").size == (32, 64)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_a_cut_off_file(tmp_path, suffix):
    path = tmp_path / f"cut.{suffix}"
    Image.effect_noise((99, 99), 50).save(path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ValueError, match=f"cut.{suffix} is damaged"):
        read_image(path)


def test_files_that_are_no_image(tmp_path):
    (tmp_path / "empty.png").touch()
    for path, reason in [
        (tmp_path / "empty.png", "empty.png is not an image"),
        (tmp_path / "absent.png", "no image file .*absent.png"),
        ("https://example.com/a.png", "URLs are not fetched"),
        (tmp_path, "Give a readable file"),
    ]:
        with pytest.raises(ValueError, match=reason):
            read_image(path)


@pytest.mark.parametrize("edge", [12, 30], ids=["where Pillow warns", "where Pillow raises"])
def test_too_many_pixels(tmp_path, monkeypatch, edge):
    Image.new("L", (edge, edge)).save(tmp_path / "big.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(ValueError, match="over 100 pixels"):
        read_image(tmp_path / "big.png")
