"""Calls of a processor with video. Beside torchvision and num2words, this writes what the stock processors give:

python -m tests.processors.stock_video
"""

import json
import tempfile
from pathlib import Path
from zlib import crc32

import numpy as np
import torch
from transformers import AutoProcessor

from tests.toy_families import TOYS

VALUES = Path(__file__).with_suffix(".json")
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
FAMILIES = ("llava_onevision", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "internvl")


def frames(count, height, width):
    values = np.arange(count * height * width * 3, dtype=np.int64)
    return (values**2 // 7 % 251).astype(np.uint8).reshape(count, height, width, 3)


def metadata(count):
    indices = [*range(0, 150 * count, 150)]
    return {"total_num_frames": 150 * count, "fps": 7.0, "duration": 150 * count / 7, "frames_indices": indices}


def calls(family):
    def taken(*videos):
        return {"videos": [*videos], "video_metadata": [metadata(len(v)) for v in videos], "do_sample_frames": False}

    whole = {"videos": [frames(23, 20, 20)], "video_metadata": [{"total_num_frames": 23, "fps": 7.0, "duration": 3.3}]}
    found = {"one": taken(frames(5, 37, 90)), "two": taken(frames(2, 6, 5), frames(2, 50, 40))}
    if family != SMOLVLM2:
        found["many"] = taken(frames(21, 9, 9))
    if family not in ("smolvlm", SMOLVLM2):
        found["by rate"] = whole | {"do_sample_frames": True, "fps": 2}
        found["by count"] = whole | {"do_sample_frames": True, "num_frames": 5, "fps": None}
    if family.startswith("qwen"):
        found["capped"] = found["one"] | {"cap_pixels_per_frame": True, "max_video_tokens": 60}
    return found


def summary(processor, call):
    """Of each output its shape, and a checksum of integers, or else some of its values."""
    text = [f"w10 {processor.video_token} w20"] * len(call["videos"])
    found = {}
    for name, values in processor(text=text, **call, padding=True, return_tensors="pt").items():
        flat = values.flatten()
        picked = flat[torch.linspace(0, len(flat) - 1, min(len(flat), 10), dtype=torch.float64).long()]
        own = [round(one, 3) for one in picked.tolist()] if flat.is_floating_point() else crc32(flat.long().numpy())
        found[name] = [[*values.shape], own]
    return found


if __name__ == "__main__":
    lines = []
    for family in (*FAMILIES, SMOLVLM2):
        with tempfile.TemporaryDirectory() as folder:
            stock = AutoProcessor.from_pretrained(TOYS[family]().save(Path(folder)) if family in TOYS else family)
        lines += [f'"{family} {name}": {json.dumps(summary(stock, call))}' for name, call in calls(family).items()]
    VALUES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
