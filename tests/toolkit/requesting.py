"""Files of requests for toy models, and their answers."""

import csv
import json
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.toys import SPECIAL, VOCABULARY, LlavaToy

SIZES = [(30, 20), (90, 90), (20, 64)]


def picture(seed):
    width, height = SIZES[seed % len(SIZES)]
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def requests(count):
    """No two ask the same. Every third has two images. The images are saved in the current folder."""
    for seed in range(4):
        picture(seed).save(f"{seed}.png")
    return [
        {
            "id": f"r{number}",
            "images": [f"{number % 4}.png", "3.png"][: 1 + (number % 3 == 2)],
            "question": " ".join(f"w{20 + number + word}" for word in range(1 + 5 * number % 7)),
        }
        for number in range(count)
    ]


def write_lines(records, name="requests.jsonl"):
    Path(name).write_text("".join(f"{one if isinstance(one, str) else json.dumps(one)}\n" for one in records))


def read_lines(name="answers.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def model_flags(model):
    return "--model", model, "--max-new-tokens", 4, "--dtype", "float32"


def batch_command(model, *flags, out="answers.jsonl"):
    return "ask", "--batch", "requests.jsonl", "--out", out, *model_flags(model), "--json", *flags


def asking(seed, question="w20 w21"):
    content = [{"type": "image", "image": picture(seed)}, {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]


def save_speller(folder, tags=(), template=None, **tokenizer_options):
    """A toy LLaVA whose tokens are characters and up to five `tags`, so that it can write JSON. `</s>` ends that."""
    letters = [letter for letter in sorted(pre_tokenizers.ByteLevel.alphabet()) if "!" <= letter <= "~"]
    letters = ["Ġ", *(letter for letter in letters if letter not in "#$%&*;=@^`|~")]  # the first is a space
    words = [*SPECIAL, *letters, *tags, *(f"<unused{index}>" for index in range(VOCABULARY))][:VOCABULARY]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [], unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    named = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "</s>", "extra_special_tokens": SPECIAL[3:]}
    toy = LlavaToy()
    model = toy.stock()
    model.generation_config.eos_token_id = words.index("</s>")
    model.save_pretrained(folder)
    processor = toy.processor(PreTrainedTokenizerFast(tokenizer_object=backend, **named, **tokenizer_options))
    processor.tokenizer.add_tokens([*tags])
    processor.chat_template = template or processor.chat_template
    processor.save_pretrained(folder)
    return folder


def read_csv(name, **options):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return [*csv.DictReader(file, **options)]


def save_pdf(name, texts):
    """A small page for each text, with a text layer. PDFium does without the table of offsets."""
    pages = " ".join(f"{3 + 2 * place} 0 R" for place in range(len(texts)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{pages}]/Count {len(texts)}>>"]
    for text in texts:
        font, content = "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>", f"BT /F 9 Tf 1 9 Td ({text}) Tj ET"
        objects += [
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 48 24]/Resources<</Font<</F {font}>>>>"
            f"/Contents {len(objects) + 2} 0 R>>",
            f"<</Length {len(content)}>>stream\n{content}\nendstream",
        ]
    body = "".join(f"{number} 0 obj\n{one}\nendobj\n" for number, one in enumerate(objects, 1))
    Path(name).write_text(f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF")
