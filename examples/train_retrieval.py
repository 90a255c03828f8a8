"""Teach a toy Qwen3-VL to find the band of a page that holds two colours, and search pages that it has not seen.

python examples/train_retrieval.py colours
"""

import random
from argparse import ArgumentParser
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import cross_entropy, normalize
from transformers import PreTrainedTokenizerFast, Qwen3VLConfig, Qwen3VLForConditionalGeneration, set_seed

import leanvlm
from leanvlm.cli.main import main as leanvlm_command

COLOURS = ("red", "green", "blue", "yellow", "black", "cyan", "magenta", "grey")
SPECIAL = ["<pad>", "<unk>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
BANDS, WIDTH, HEIGHT = 4, 64, 64
PRUNINGS = {"unpruned": [], "pruned": ["--skip-blank", "--keep", "0.5"]}

Page = tuple[Image.Image, list[str]]  # and the query for each band


def make_pages(seed: int) -> list[Page]:
    """16 pages that hold each ordered pair of colours once, as two blocks of any size in one band."""
    pick, pairs = random.Random(seed), [*product(COLOURS, repeat=2)]
    pick.shuffle(pairs)
    pages, step = [], HEIGHT // BANDS
    for first in range(0, len(pairs), BANDS):
        image = Image.new("RGB", (WIDTH, HEIGHT), "white")
        for band, pair in enumerate(pairs[first : first + BANDS]):
            for half, colour in enumerate(pair):
                left, top = half * WIDTH // 2 + pick.randint(0, 12), band * step + pick.randint(0, 4)
                right, bottom = left + pick.randint(10, 19), top + pick.randint(7, 11)
                ImageDraw.Draw(image).rectangle((left, top, right, bottom), colour)
        pages.append((image, [f"{left}-left {right}-right" for left, right in pairs[first : first + BANDS]]))
    return pages


def new_repository(folder: Path) -> Path:
    """A stock Qwen3-VL at toy size, with random weights, converted for retrieval."""
    words = [*SPECIAL, *(f"{colour}-{side}" for colour in COLOURS for side in ("left", "right"))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", extra_special_tokens=SPECIAL[1:])
    sizes = {"hidden_size": 64, "intermediate_size": 128}
    text = {"vocab_size": len(words), "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    encoder = {"depth": 1, "num_heads": 2, "patch_size": 4, "out_hidden_size": 64, "num_position_embeddings": 4}
    vision = sizes | encoder | {"deepstack_visual_indexes": [0]}
    language = sizes | text | {"head_dim": 32, "rope_parameters": rope}
    config = Qwen3VLConfig(text_config=language, vision_config=vision, image_token_id=3)
    Qwen3VLForConditionalGeneration(config).save_pretrained(folder / "stock")
    tokenizer.save_pretrained(folder / "stock")
    return leanvlm.convert(folder / "stock", folder / "untrained", family="chunked")


def train(model: leanvlm.ChunkedImageModel, processor: leanvlm.ChunkedImageProcessor, steps: int) -> None:
    """Each query is to pick its own band among all bands of the batch. Every other step is pruned."""
    optimizer = torch.optim.AdamW(model.train().parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    for step in range(steps):
        images, queries = zip(*make_pages(1000 + step)[:8], strict=True)
        pruning = {"method": "auto", "keep": 0.5} if step % 2 else {"method": "none"}
        bands = model(**processor(images=images), pruning=pruning).embeddings.flatten(0, 1)
        asked = model(**processor(text=[query for own in queries for query in own])).embeddings[:, 0]
        cosines = normalize(asked.tanh()) @ normalize(bands.tanh()).T  # tanh, as in the step to int8
        loss = cross_entropy(10 * cosines, torch.arange(len(asked)))
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.2f}", flush=True)


def accuracy(folder: Path, name: str, shelves: int) -> dict[str, float]:
    """How often the best hit among 16 unseen pages is the right page, and the right band of it."""
    model, found = leanvlm.load(folder / "trained"), []
    for seed in range(shelves):
        shelf, index, pages = folder / f"pages-{seed}", folder / f"index-{seed}-{name}", make_pages(seed)
        shelf.mkdir(exist_ok=True)
        for number, (image, _) in enumerate(pages):
            image.save(shelf / f"{number}.png")
        leanvlm_command(["index", str(shelf), "--model", str(folder / "trained"), "--out", str(index), *PRUNINGS[name]])
        search = leanvlm.PageIndex.open(index).search
        for number, (_, queries) in enumerate(pages):
            hits = [search(vector, top=1)[0] for vector in model.encode_queries(queries)]
            found += [(hit.file.stem == str(number), hit.band == band) for band, hit in enumerate(hits)]
    return {"page": sum(page for page, _ in found) / len(found), "band": sum(map(all, found)) / len(found)}


def main(argv: Sequence[str] | None = None) -> dict[str, dict[str, float]]:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder; the model goes to OUT/trained")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--shelves", type=int, default=4, help="sets of 16 pages to test on")
    arguments = parser.parse_args(argv)

    set_seed(0)
    model = leanvlm.load(new_repository(arguments.out))
    processor = model.own_processor()
    processor.chunks, processor.min_pixels = BANDS, WIDTH * HEIGHT
    train(model, processor, arguments.steps)
    model.save_pretrained(arguments.out / "trained")
    processor.save_pretrained(arguments.out / "trained")

    results = {name: accuracy(arguments.out, name, arguments.shelves) for name in PRUNINGS}
    for name, shares in {**results, "chance": {"page": 1 / 16, "band": 1 / 64}}.items():
        print(f"{name:>8}: right page {shares['page']:.1%}, right page and band {shares['band']:.1%}")
    return results


if __name__ == "__main__":
    main()
