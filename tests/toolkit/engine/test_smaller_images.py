"""`max_pixels` and OpenAI's low detail. The truth is the stock model on a smaller image."""

import pytest
from PIL import Image

from leanvlm import Engine
from tests.models.test_tower_families import waves
from tests.toolkit.requesting import model_flags
from tests.toolkit.serving.served import file_of, served, uri_of, with_part
from tests.toy_families import TOYS

LARGE = waves(64, 128)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return TOYS["qwen3_vl"]().save(tmp_path_factory.mktemp("qwen"))


def about(image, **fields):
    return with_part({"type": "image", "image": image, **fields}, "w20")


def test_max_pixels_is_the_same_everywhere(qwen, cli, here):
    engine = Engine(qwen, {"method": "none"}, max_new_tokens=4)
    small = LARGE.resize((LARGE.width // 8, LARGE.height // 8), Image.Resampling.LANCZOS)
    expected, limit = engine.answer(about(small)), small.width * small.height
    assert expected.prompt_tokens < engine.answer(about(LARGE)).prompt_tokens
    limited = Engine(qwen, {"method": "none"}, max_new_tokens=4, max_pixels=limit)
    for reply in engine.answer(about(LARGE), max_pixels=limit), limited.answer(about(LARGE)):
        assert reply.to_dict() == expected.to_dict()
    LARGE.save("large.png")
    out = cli("ask", "large.png", "w20", *model_flags(qwen), "--method", "none", "--max-pixels", limit)[1]
    with served(qwen) as server:
        messages = with_part({"type": "image_url", "image_url": {"url": uri_of(file_of(LARGE))}}, "w20")
        response = server.create(messages, extra_body={"mm_processor_kwargs": {"max_pixels": limit}})
    assert out.strip() == response.choices[0].message.content == expected.text


def test_low_detail_is_the_overview_alone_on_a_model_with_tiles(tmp_path):
    folder = TOYS["idefics3"]().save(tmp_path)
    expected = Engine(folder, {"method": "downscale", "tiles": 1}, max_new_tokens=4).answer(about(LARGE))
    with served(folder) as server:
        url = uri_of(file_of(LARGE))
        low, usual = (
            server.create(with_part({"type": "image_url", "image_url": {"url": url, "detail": detail}}, "w20"))
            for detail in ("low", "auto")
        )
    assert low.choices[0].message.content == expected.text != usual.choices[0].message.content


def test_low_detail_scales_an_image_to_512_pixels(qwen):
    engine = Engine(qwen, lazy=True)
    (message,) = engine.dialogue(about(Image.new("RGB", (2048, 2048)), detail="low"))
    assert message.parts[0].source.size == (512, 512)
