"""Pruning an A4 page at the small retrieval model's shape, with random weights; and a search of 100,000 pages."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch
from interleaving import interleaved, ratio
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, Qwen2VLImageProcessorPil

from leanvlm import ChunkedImageConfig, ChunkedImageModel, ChunkedImageProcessor, ImageEncodingConfig, PageIndex
from leanvlm.retrieval.index_store import Page, Part, write_manifest, write_part
from leanvlm.runtime.hardware import describe, pick_dtype
from leanvlm.utils.migrations import FORMATS

TEXT = {  # the width and the layers are the small model's; the other sizes are assumed
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "layer_types": ["linear_attention", "full_attention"] * 6,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "vocab_size": 8,
    "is_causal": False,
}
ENCODER = {"model_type": "qwen3_5_vision", "depth": 1, "hidden_size": 64, "num_heads": 1, "out_hidden_size": 1024}
METHODS = ("divprune", "visionzip", "random")
PAGES, BANDS, SIZE, ROUNDS = 100_000, 8, 1024, 7


@torch.no_grad()
def page() -> None:
    """The vision encoder runs beforehand and is not timed."""
    words = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), extra_special_tokens=words)
    tokenizer.add_tokens(["[Q] ", "[D] ", "<|chunk_sep|>"])
    image = np.random.default_rng(0).integers(0, 256, (1754, 1240, 3), np.uint8)
    inputs = ChunkedImageProcessor(Qwen2VLImageProcessorPil(patch_size=16), tokenizer)(images=image)
    config = ChunkedImageConfig(text_config=TEXT, vision_config=ENCODER, image_token_id=tokenizer.vocab[words[1]])
    model = ChunkedImageModel._from_config(config, dtype=pick_dtype(torch.device("cpu"), None)).eval()
    seen = model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"], output_attention_stats=True)
    settings: list[dict[str, object]] = [
        {"method": "none"},
        *({"method": method, "keep": 0.33} for method in METHODS),
    ]
    times = interleaved(*(partial(model, **inputs, image_outputs=seen, pruning=one) for one in settings), rounds=ROUNDS)
    print(f"{inputs['input_ids'].shape[1]} tokens, {model.dtype}\n| Pruning | Seconds | Speed-up |\n|---|---|---|")
    for one, own in zip(settings, times, strict=True):
        print(f"| {' '.join(map(str, one.values()))} | {median(own):.3f} | {ratio(times[0], own, 2)} |")


def search(folder: Path) -> None:
    vectors = torch.randint(-127, 128, (PAGES, BANDS, SIZE), dtype=torch.int8)
    matrix, query = vectors.flatten(0, 1).float(), torch.randn(SIZE)
    pages = [Page(f"{number}.png", 1, 1, "", "", [1240, 1754], 49) for number in range(PAGES)]
    model = dict.fromkeys(("model", "fingerprint", "pruning"))
    write_manifest(folder, {"format": FORMATS["index"], "encoding": asdict(ImageEncodingConfig()), **model})
    write_part(folder, Part(pages, vectors, matrix.norm(dim=1).view(PAGES, BANDS)))
    start = perf_counter()
    index = PageIndex.open(folder)
    print(f"\nOpening {PAGES} pages takes {perf_counter() - start:.2f} s")
    print("| | Seconds | Of the bare product |\n|---|---|---|")
    times = interleaved(lambda: matrix @ query, lambda: index.search(query), rounds=ROUNDS)
    for name, own in zip(("bare float32 product", "search"), times, strict=True):
        print(f"| {name} | {median(own):.3f} | {ratio(own, times[0], 2)} |")


if __name__ == "__main__":
    print(f"{describe(torch.device('cpu'))}; medians of {ROUNDS} rounds, with their range")
    page()
    with TemporaryDirectory() as scratch:
        search(Path(scratch))
