import os
from base64 import b64encode
from io import BytesIO, StringIO

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from leanvlm.processors.media import media_sources
from leanvlm.processors.media.image_reading import read_image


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


def noise():
    return Image.merge("RGB", [Image.effect_noise((7, 5), spread) for spread in (40, 60, 80)])


def test_every_kind_of_source_gives_the_same_pixels(tmp_path):
    path = tmp_path / "noise.png"
    noise().save(path)
    values, content = np.array(Image.open(path)), path.read_bytes()
    reading, writing = os.pipe()
    os.write(writing, content)
    os.close(writing)
    with path.open("rb") as file, os.fdopen(reading, "rb") as pipe, Image.open(path) as lazy:
        for source in (
            *(path, str(path), content, bytearray(content), BytesIO(content), file, file, pipe, lazy),
            *(b64encode(content).decode(), f"data:image/png;base64,{b64encode(content).decode()}"),
            *(values, values / 255, values.astype(float), values.astype(int), values.astype(np.uint16) * 257),
            *(values.transpose(2, 0, 1), torch.tensor(values), torch.tensor(values).permute(2, 0, 1) / 255),
        ):
            image = read_image(source)
            assert (image.mode, np.array_equal(image, values)) == ("RGB", True), source
        assert (file.closed, file.tell()) == (False, 0)


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_of_pillow(mode):
    image = read_image(Image.new(mode, (4, 2)))
    assert (image.mode, image.size) == ("RGB", (4, 2))


@pytest.mark.parametrize(
    ("array", "colour"),
    [
        (np.full((5, 6), 90, np.uint8), (90, 90, 90)),
        (np.full((5, 6, 1), 1), (1, 1, 1)),
        (np.ones((5, 6), bool), (255, 255, 255)),
        (np.zeros((5, 6, 4), np.uint8), (255, 255, 255)),
        (np.full((5, 6, 3), 1.0001), (255, 255, 255)),
        (torch.full((1, 5, 6), 0.25, dtype=torch.bfloat16, requires_grad=True), (64, 64, 64)),
    ],
)
def test_arrays(array, colour):
    assert read_image(array).getcolors() == [(30, colour)]


def test_an_array_of_few_rows_finds_its_three_channels():
    assert read_image(np.zeros((3, 9, 2), np.uint8)).size == (2, 9)
    assert read_image(np.zeros((3, 9, 3), np.uint8)).size == (9, 3)
    assert read_image(torch.zeros(3, 9, 3)).size == (3, 9)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L", "RGB", "I;16"])
def test_black_text_on_a_clear_background_stays_readable(tmp_path, mode):
    ink, options = np.eye(4, dtype=np.uint8), {"transparency": (1, 1, 1) if mode == "RGB" else 1}
    if mode in ("RGBA", "LA"):
        image, options = Image.fromarray(np.stack([0 * ink, 255 * ink], 2)).convert(mode), {}
    else:
        image = Image.fromarray(1 - ink).convert(mode)  # the background is all but black, and marked as clear
    image.save(tmp_path / "text.png", **options)
    assert np.array_equal(read_image(tmp_path / "text.png").convert("L"), 255 - 255 * ink)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_an_image_is_turned_once(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.new("RGB", (64, 32))
    image.paste("white", (0, 0, 32, 32))  # its left becomes the top
    image.save(tmp_path / f"turned.{suffix}", exif=exif)
    for upright in (once := read_image(tmp_path / f"turned.{suffix}"), read_image(once)):
        assert (upright.size, upright.getpixel((16, 8))[0] > 200) == ((32, 64), True)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bomb_is_refused_before_it_is_decoded(monkeypatch):
    file = BytesIO()
    Image.new("1", (10_000, 10_000)).save(file, "PNG")
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    for source in (file.getvalue(), file, Image.open(file)):
        with pytest.raises(ValueError, match="over 89478485 pixels"):
            read_image(source)


def test_a_url_is_fetched_only_on_request(tmp_path, server, monkeypatch):
    address, asked = server
    Image.new("L", (4, 2), 90).save(tmp_path / "grey.png")
    with pytest.raises(ValueError, match="allow_urls=True"):
        read_image(f"{address}/grey.png")
    assert not asked
    assert read_image(f"{address}/grey.png", allow_urls=True).getcolors() == [(8, (90, 90, 90))]
    assert asked == ["/grey.png"]
    with pytest.raises(ValueError, match=r"Cannot fetch .*absent\.png: .*404"):
        read_image(f"{address}/absent.png", allow_urls=True)
    monkeypatch.setattr(media_sources, "DOWNLOAD_BYTES", 10)
    with pytest.raises(ValueError, match="over 10 bytes"):
        read_image(f"{address}/grey.png", allow_urls=True)


def test_other_things_that_are_no_image(tmp_path):
    noise().save(tmp_path / "noise.png")
    with (tmp_path / "noise.png").open("rb") as closed, Image.open(tmp_path / "noise.png") as unread:
        pass
    for source, reason in [
        (b"", "given as 0 bytes is not an image"),
        (StringIO("text"), "mode 'rb'"),
        (closed, "noise.png is closed"),
        (unread, "noise.png was closed"),
        ("data:image/png;base64,abcde", "base64 is damaged"),
        ("x" * 5000, "Cannot open the image"),
        (None, "from a NoneType"),
        (Image.new("RGB", (0, 3)), "no pixels"),
        (np.zeros((0, 4, 3)), r"got \(0, 4, 3\)"),
        (np.zeros((5, 6, 7)), "1 to 4 channels"),
        (np.full((5, 6), -1.0), "not normalised"),
        (np.full((5, 6), np.nan), "from nan"),
        (np.full((5, 6), "a"), "must hold numbers"),
    ]:
        with pytest.raises(ValueError, match=reason):
            read_image(source)
