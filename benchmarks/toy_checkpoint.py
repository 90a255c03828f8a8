"""Save a LLaVA with a few narrow layers and random weights, to load a server with many requests."""

from argparse import ArgumentParser
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<pad>", "</s>", "<image>"]
SIDE, PATCH = 32, 4
TEMPLATE = (
    "{% for message in messages %}{{ message['role'] }}: {% for part in message['content'] %}"
    "{{ '<image>' if part['type'] == 'image' else part['text'] }}{% endfor %} {% endfor %}assistant:"
)


def toy_processor(side: int = SIDE, patch: int = PATCH) -> transformers.LlavaProcessor:
    """Its tokens are the printable ASCII characters."""
    words = [*SPECIAL, "Ġ", *map(chr, range(ord("!"), ord("~") + 1))]  # "Ġ" is a space
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=SPECIAL[0], eos_token=SPECIAL[1], extra_special_tokens=SPECIAL[2:]
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=side)
    return transformers.LlavaProcessor(images, tokenizer, patch, "default", TEMPLATE, num_additional_image_tokens=1)


def save_toy(folder: Path) -> Path:
    processor = toy_processor()
    processor.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    tokens = {"vocab_size": len(processor.tokenizer), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.LlavaConfig(
        text_config=sizes | tokens | {"num_hidden_layers": 4, "initializer_range": 0.2},
        vision_config=sizes | {"num_hidden_layers": 2, "image_size": SIDE, "patch_size": PATCH},
        image_token_index=2,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    save_toy(parser.parse_args().folder)
