"""Opening what `mix` runs: one of our models with its images, or any causal model."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ..conversions.loading import RETRIEVERS, load, load_config, load_exactly, load_processor, read_config, valid_config
from ..generation.image_operands import PrunedImage
from ..hardware import pick_device, pick_dtype
from ..models.families import FAMILIES
from ..processors.image_reading import read_image
from .options import BUDGETS, chosen_settings

PRUNING_FLAGS = ("method", "pruning", "pruning_loc", "audio_keep", "skip_blank", *BUDGETS)


def bindings(flag: str, pairs: Sequence[str] | None) -> dict[str, str]:
    bound: dict[str, str] = {}
    for pair in pairs or ():
        name, _, value = pair.partition("=")
        if not name or not value:
            raise ValueError(f"{flag} takes NAME=FILE, where the prompt has <image:NAME>; got {pair!r}.")
        if name in bound:
            raise ValueError(f"{flag} names {name!r} twice. Give each name once.")
        bound[name] = value
    return bound


def load_for_mixing(files: dict[str, str], arguments: Namespace) -> tuple[Any, Any, dict[str, Any]]:
    """The model, its processor or tokenizer, and the images. The weights are read last."""
    budgets = bindings("--image-pruning", arguments.image_pruning)
    if unbound := budgets.keys() - files.keys():
        raise ValueError(f"--image-pruning names {min(unbound)!r}, which is no image. Bind it with --image.")
    images: dict[str, Any] = {name: read_image(file, allow_urls=arguments.allow_urls) for name, file in files.items()}
    device, kind = pick_device(arguments.device), read_config(arguments.model).get("model_type")
    if kind not in RETRIEVERS and not any(kind in (family.name, family.config.model_type) for family in FAMILIES):
        if images or any(getattr(arguments, name) is not None for name in PRUNING_FLAGS):
            raise ValueError(
                f"{arguments.model} is a {kind!r} model, which leanvlm can neither show images nor prune. "
                f"Leave those flags out, or use one of: {', '.join(family.name for family in FAMILIES)}."
            )
        return *_load_causal(arguments, device), images
    config = load_config(arguments.model)
    for name, source in budgets.items():
        own = Namespace(**dict.fromkeys(PRUNING_FLAGS) | {"pruning": source})
        images[name] = PrunedImage(images[name], chosen_settings(config, own))
    settings, processor = chosen_settings(config, arguments), load_processor(arguments.model)
    dtype = pick_dtype(device, config.dtype, arguments.dtype)
    return load(arguments.model, settings, dtype=dtype, device_map=device), processor, images


def _load_causal(arguments: Namespace, device: torch.device) -> tuple[Any, Any]:
    with valid_config():
        config = AutoConfig.from_pretrained(arguments.model, trust_remote_code=False)
    if type(config) not in AutoModelForCausalLM._model_mapping or config.is_encoder_decoder:
        raise ValueError(f"{arguments.model} is a {config.model_type!r} model. Give a causal language model.")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, trust_remote_code=False)
    if not tokenizer.vocab_size:
        raise ValueError(f"{arguments.model} has no tokenizer. Save one beside the weights.")
    # Merging takes differences of logits, and those of models trained in float32 can be too large for half precision.
    name = "float32" if arguments.dtype == "auto" and config.dtype in (None, torch.float32) else arguments.dtype
    options = {"dtype": pick_dtype(device, config.dtype, name), "device_map": device}
    model, _ = load_exactly(
        AutoModelForCausalLM, arguments.model, may_hold_more=True, trust_remote_code=False, **options
    )
    return model, tokenizer
