"""The four Qwen-VL backbones at toy size, and pages for them."""

import json

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import leanvlm

WORDS = [
    "<pad>",
    "<unk>",
    "[D] ",
    "<|vision_start|>",
    "<|image_pad|>",
    "<|vision_end|>",
    "<|chunk_sep|>",
    "[Q] ",
    *"abcd",
]
BACKBONES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
IMAGE = 4


def tokenizer(for_retrieval=True, side="right"):
    words = [word if for_retrieval or index not in (2, 6, 7) else f"w{index}" for index, word in enumerate(WORDS)]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    named = {"pad_token": "<pad>", "unk_token": "<unk>", "extra_special_tokens": words[3:6], "padding_side": side}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)


def make_processor(patch=16, side="right", **options):
    images = transformers.Qwen2VLImageProcessorPil(patch_size=patch, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    return leanvlm.ChunkedImageProcessor(images, tokenizer(side=side), **options)


def stock_config(kind, is_causal=False):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    text = {"vocab_size": len(WORDS), "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "rope_parameters": rope}
    text |= {"initializer_range": 0.2, "is_causal": is_causal, "bos_token_id": None, "eos_token_id": None}
    vision = {"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.2}
    wide = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
    vision |= {
        "qwen2_vl": {"embed_dim": 16, "hidden_size": 32},
        "qwen2_5_vl": wide | {"window_size": 16, "fullatt_block_indexes": [1]},
        "qwen3_vl": wide | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
        "qwen3_5": wide | {"num_position_embeddings": 16},
    }[kind]
    if kind == "qwen3_5":
        text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
        text |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    return transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, image_token_id=IMAGE)


def model_and_stock(kind, attention="sdpa", is_causal=False, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        stock = transformers.AutoModel.from_config(stock_config(kind, is_causal), attn_implementation=attention)
        parts = {name: getattr(stock_config(kind, is_causal), name) for name in ("text_config", "vision_config")}
        config = leanvlm.ChunkedImageConfig(**parts, image_token_id=IMAGE, embedding_dim=24)
        model = leanvlm.ChunkedImageModel._from_config(config, attn_implementation=attention)
    model.load_state_dict(stock.state_dict() | {"contextual_projection.weight": model.contextual_projection.weight})
    model.processor = make_processor(4, chunks=3, min_pixels=64, max_pixels=64 * 96)
    return model.eval(), stock.eval()


def save_published(folder, seed=0):
    """The published layout, with code that must never run."""
    model, stock = model_and_stock("qwen3_5", seed=seed)
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    own = {"model_type": "pplx_contextual_qwen3_5", "embedding_dim": 24, "query_length": 6, "document_length": 9}
    own |= {"auto_map": {"AutoConfig": "their_code.Config"}, "is_causal": False, "query_prefix": "[Q] "}
    (folder / "config.json").write_text(json.dumps(stock.config.to_dict() | own))
    (folder / "their_code.py").write_text("raise SystemExit('the code of the source ran')")
    tokenizer().save_pretrained(folder)
    return folder


def page(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))
