"""In float32, vLLM with the plugin gives the engine's tokens. `make test-vllm` runs these."""

import gc
import subprocess
import sys
import time
from base64 import b64encode
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import pytest
import torch
from PIL import Image, ImageDraw
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import leanvlm
from leanvlm.cli.options import DEFAULT_MODEL
from tests.models.test_tower_savings import noise, page
from tests.toolkit.launching import PATIENCE, free_port
from tests.toy_families import TOYS
from tests.toys import MERGED, RETILED, SAMPLE_IMAGE

SMALL = {"kv_cache_memory_bytes": 256 << 20, "gpu_memory_utilization": 0.2, "max_model_len": 2048, "dtype": "float32"}
TOKENS = 6


def wide(family, **options):
    """vLLM's attention takes no head under 32 values."""

    class Wide(TOYS[family]):
        def config(self):
            config = super().config()
            text, vision = config.text_config, config.vision_config
            text.hidden_size, text.head_dim = 128, 64 if family == "qwen3_5" else 32
            if self.has_axes:
                text.rope_parameters |= {"mrope_section": [6, 5, 5], "mrope_interleaved": family != "qwen2_5_vl"}
                config.vision_start_token_id, config.vision_end_token_id, vision.hidden_size = 5, 6, 64
                vision.out_hidden_size = text.hidden_size
            if family == "qwen3_5":
                text.linear_key_head_dim = text.linear_value_head_dim = 128
            return config

    return Wide(depth=4, **options)


@contextmanager
def in_vllm(model, **options):
    """Prefills are cut into chunks, also within an image."""
    options = SMALL | {"max_num_batched_tokens": 48, "max_num_seqs": 4, "enable_prefix_caching": True} | options
    try:
        yield LLM(str(model), enforce_eager=True, **options)
    finally:
        gc.collect()
        cleanup_dist_env_and_memory()


def asking(images, question):
    parts = [*({"type": "image", "image": one} for one in images), {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def assert_as_the_engine(llm, engine, requests, tokens=TOKENS):
    """One by one, so that a later request finds an earlier one's prefix. It gives the outputs."""
    outputs = []
    for images, question in requests:
        reply = engine.answer(asking(images, question), max_new_tokens=tokens)
        text = engine.processor.apply_chat_template(asking(images, question), add_generation_prompt=True)
        prompt = {"prompt": text, **({"multi_modal_data": {"image": images}} if images else {})}
        options = SamplingParams(temperature=0, max_tokens=len(reply.token_ids), ignore_eos=True)
        outputs += llm.generate(prompt, options, use_tqdm=False)
        assert [*outputs[-1].outputs[0].token_ids] == reply.token_ids, question
        placeholders = outputs[-1].prompt_token_ids.count(engine.config.image_token_id)
        assert placeholders == reply.report.tokens_per_layer[0]
    return outputs


@pytest.mark.parametrize(
    ("family", "pruning"),
    [
        ("llava", {"method": "visionzip", "keep": 0.5}),
        ("llava", {"method": "divprune", "keep": 0.3}),
        ("idefics3", MERGED),
        ("idefics3", RETILED),
        ("idefics3", {"method": "downscale"}),
        ("qwen2_5_vl", {"method": "pixelprune"}),
        ("qwen3_vl", {"method": "pixelprune"}),
        ("qwen3_5", {"method": "pixelprune"}),
    ],
    ids=str,
)
def test_a_converted_toy(family, pruning, tmp_path):
    folder = leanvlm.convert(wide(family, tower_spread=0.2).save(tmp_path / "stock"), tmp_path / "lean", pruning)
    first, long = page(96, 60), "w20 w21 w22 " * 50
    requests = [([first], long), ([first], f"{long} w30"), ([noise(30, 60)], "w40"), ([], "w41 w42")]
    if family != "llava":  # there the engine has one budget for all of a prompt's images
        requests.append(([page(40, 90, 1), first, noise(20, 20)], "w43"))
    dtype, tokens = ("bfloat16", 1) if family == "qwen3_5" else ("float32", TOKENS)  # as its linear attention needs
    with in_vllm(folder, block_size=32, dtype=dtype) as llm:
        outputs = assert_as_the_engine(llm, leanvlm.Engine(folder, dtype="float32"), requests, tokens)
        if family == "llava":
            both = {"prompt": "w10 <image> w11 <image> w12", "multi_modal_data": {"image": [first, noise(30, 60)]}}
            (output,) = llm.generate(both, SamplingParams(max_tokens=1), use_tqdm=False)
            assert output.prompt_token_ids.count(3) == 2 * outputs[0].prompt_token_ids.count(3)
    assert outputs[1].num_cached_tokens > 0 or family == "qwen3_5"


@pytest.mark.parametrize(
    ("family", "message"),
    [("llava", r"between the language model's layers.*visionzip"), ("llava_next", "cannot prune")],
)
def test_what_it_cannot_follow_is_refused_on_loading(family, message, tmp_path):
    folder = leanvlm.convert(wide(family).save(tmp_path / "stock"), tmp_path / "lean", {"method": "sparsevlm"})
    with pytest.raises(ValueError, match=message), in_vllm(folder):
        pass


def banner(number):
    """A row of tiles, with a part of the sample picture and some print."""
    image = Image.new("RGB", (1024, 256), "white")
    image.paste(Image.open(SAMPLE_IMAGE).crop((20 * number, 10 * number, 20 * number + 300, 10 * number + 256)))
    ImageDraw.Draw(image).text((400 + 9 * number, 90), f"Total: {37 * number + 5}.50", "black", font_size=20 + number)
    return image


@pytest.mark.parametrize("count", [20])
def test_the_real_stock_checkpoint_with_one_override(count):
    requests = [([banner(number)], ("What is the total?", "What is shown?")[number % 2]) for number in range(count)]
    overrides = {"architectures": ["LeanIdefics3ForConditionalGeneration"]}
    with in_vllm(DEFAULT_MODEL, hf_overrides=overrides, max_num_batched_tokens=256, skip_mm_profiling=True) as llm:
        assert_as_the_engine(llm, leanvlm.Engine(DEFAULT_MODEL, dtype="float32"), requests)


def test_through_vllm_serve_with_openais_client(tmp_path):
    folder, port = leanvlm.convert(DEFAULT_MODEL, tmp_path / "lean"), free_port()
    banner(3).save(file := tmp_path / "banner.png")
    url = f"data:image/png;base64,{b64encode(file.read_bytes()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is the total?"}]
    messages = [{"role": "user", "content": parts}]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--host=127.0.0.1", f"--port={port}", *flags]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with subprocess.Popen([*command, "--enforce-eager", "--skip-mm-profiling"]) as server:
        try:
            deadline, reply = time.monotonic() + PATIENCE, None
            while reply is None and server.poll() is None and time.monotonic() < deadline:
                time.sleep(1)
                with suppress(openai.APIConnectionError):
                    reply = client.chat.completions.create(
                        model=str(folder), messages=messages, max_tokens=TOKENS, temperature=0
                    )
        finally:
            server.terminate()
    expected = leanvlm.Engine(folder, dtype=torch.float32).answer(messages, max_new_tokens=TOKENS)
    assert reply.choices[0].message.content.strip() == expected.text
