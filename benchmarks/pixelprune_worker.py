"""The authors' PixelPrune, for qwen_pixelprune.py. It needs their package and transformers 4.57."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import torch
from pixelprune import apply_pixelprune
from pixelprune.core import compute_merged_keep_indices
from pixelprune.patches.qwen3_vl_hf import normalize_pixel_values_for_selector
from safetensors.torch import load_file
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration


def build(config_file: Path) -> Callable[..., object]:
    """The model's `generate`."""
    values = json.loads(config_file.read_text(encoding="utf-8"))
    text = values["text_config"] | {
        "rope_scaling": values["text_config"]["rope_parameters"],
        "tie_word_embeddings": True,
    }
    config = Qwen3VLConfig(text_config=text, vision_config=values["vision_config"], tie_word_embeddings=True)
    return Qwen3VLForConditionalGeneration._from_config(config, dtype=torch.float32).eval().generate


@torch.no_grad()
def main() -> None:
    apply_pixelprune(model="qwen3_vl")
    generate = build(Path(sys.argv[1]))
    for task, file in map(json.loads, sys.stdin):
        inputs = {name: one.clone() for name, one in load_file(file).items() if name != "mm_token_type_ids"}
        if task == "cells":
            pixels = normalize_pixel_values_for_selector(inputs["pixel_values"])
            result = {"cells": compute_merged_keep_indices(pixels, inputs["image_grid_thw"])[0].tolist()}
        else:
            start = perf_counter()
            generate(**inputs, max_new_tokens=1, do_sample=False)
            result = {"seconds": perf_counter() - start}
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
