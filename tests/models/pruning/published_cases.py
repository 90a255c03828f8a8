"""The toy models and prompts on which the methods' authors' own code gave published_values.json.

That code fixes LLaVA-1.5's sizes: 35 tokens before the image, 576 in a tile, and 24 layers in the vision encoder. The
weights come from NumPy's legacy generator, whose numbers never change.
"""

from functools import cache
from zlib import crc32

import numpy as np
import torch
import transformers

from leanvlm.models.families import find_family
from tests.toys import IMAGE, VOCABULARY

EDGE, BEFORE = 96, 35


def normal(name, *shape):
    return torch.from_numpy(np.random.RandomState(crc32(name.encode())).standard_normal(shape)).float()


def weight(name, shape):
    name = name.replace("vision_model.", "")  # which only some versions of transformers have
    if "norm" in name and name.endswith("weight"):
        return torch.ones(shape)
    spread = 0.3 if "q_proj" in name or "k_proj" in name else 0.03 if "layers" in name else 0.2
    return spread * normal(name, *shape)


@cache
def model(family="llava"):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
    text = transformers.LlamaConfig(**sizes, num_hidden_layers=32, vocab_size=VOCABULARY, eos_token_id=None)
    vision = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=24, image_size=EDGE, patch_size=4)
    grids = {"image_grid_pinpoints": [[2 * EDGE, 2 * EDGE]]} if family == "llava_next" else {}
    kind = find_family(family)
    parts = {"text_config": text, "vision_config": vision, "tie_word_embeddings": False}
    built = kind.model(kind.config(**parts, image_token_index=IMAGE, **grids))
    built.load_state_dict({name: weight(name, values.shape) for name, values in built.state_dict().items()})
    return built.eval()


def inputs(family="llava"):
    """On LLaVA-NeXT, an overview and 2 x 2 tiles without padding, with a newline token after each of their 48 lines."""
    words = torch.from_numpy(np.random.RandomState(0).randint(10, VOCABULARY, BEFORE + 12))
    tokens, pixels = 576, {"pixel_values": normal("pixels", 1, 3, EDGE, EDGE)}
    if family == "llava_next":
        tokens = 5 * 576 + 48
        pixels = {"pixel_values": normal("pixels", 1, 5, 3, EDGE, EDGE), "image_sizes": torch.tensor([[2 * EDGE] * 2])}
    ids = torch.cat([words[:BEFORE], torch.full((tokens,), IMAGE), words[BEFORE:]])[None]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **pixels}
