"""What SmallVLMProcessor adds to the time of its image processor and tokenizer, from 0 to 100 images in a sample."""

from functools import partial
from statistics import median, quantiles

import numpy as np
from interleaving import interleaved
from PIL import Image
from transformers import AutoTokenizer, Siglip2ImageProcessorPil

from leanvlm import SmallVLMProcessor

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = [(640, 480, 1), (640, 480, 10), (640, 480, 100), (64, 32, 1), (64, 32, 10), (64, 32, 100), (0, 0, 0)]
QUESTION = "Describe what you see, and say what differs from one picture to the next. "


def parts_alone(processor: SmallVLMProcessor, text: str, images: list[Image.Image]) -> None:
    processor.tokenizer(text, return_tensors="pt")
    if images:
        processor.image_processor(images, return_tensors="pt")


def main() -> None:
    processor = SmallVLMProcessor(AutoTokenizer.from_pretrained(TOKENIZER), Siglip2ImageProcessorPil())
    noise = np.random.default_rng(0)
    print("| Images | Parts alone, ms | Processor, ms | Added (quartiles) |\n|---|---|---|---|")
    for width, height, count in CASES:
        images = [Image.fromarray(noise.integers(0, 256, (height, width, 3), np.uint8)) for _ in range(count)]
        text = f"Picture: {processor.image_token}\n" * count + QUESTION
        calls = partial(parts_alone, processor, text, images), partial(processor, text, images)
        alone, ours = interleaved(*calls, rounds=max(40, 400 // max(count, 1)))
        low, added, high = quantiles(own / theirs - 1 for own, theirs in zip(ours, alone, strict=True))
        name = f"{count} of {width} x {height}" if count else "none"
        print(
            f"| {name} | {1e3 * median(alone):.2f} | {1e3 * median(ours):.2f} | {added:.1%} ({low:.0%} to {high:.0%}) |"
        )


if __name__ == "__main__":
    main()
