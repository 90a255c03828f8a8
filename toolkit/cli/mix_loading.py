"""Opening what `mix` runs: one of our models with its images, or any causal model."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, ProcessorMixin

from ..conversions.hub_source import Source, from_pretrained
from ..conversions.loading import RETRIEVERS, load_config, load_exactly, load_processor, read_config, valid_config
from ..generation.expansion import PromptArray
from ..generation.image_operands import PrunedImage
from ..generation.lexing import Placeholder
from ..models.families import FAMILIES
from ..processors.image_limits import is_quickly_read, least_tokens, require_few_pixels
from ..processors.image_reading import header_size, read_image
from .loading_flags import Loader, chosen_source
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


def load_for_mixing(array: PromptArray, files: dict[str, str], arguments: Namespace) -> tuple[Any, Any, dict[str, Any]]:
    """The model, its processor or tokenizer, and the images. The weights are read last."""
    budgets = bindings("--image-pruning", arguments.image_pruning)
    if unbound := budgets.keys() - files.keys():
        raise ValueError(f"--image-pruning names {min(unbound)!r}, which is no image. Bind it with --image.")
    sizes = {name: header_size(file) for name, file in files.items()}
    require_few_pixels(files.values())
    source = chosen_source(arguments)
    kind = read_config(source).get("model_type")
    if kind not in RETRIEVERS and not any(kind in (family.name, family.config.model_type) for family in FAMILIES):
        if files or any(getattr(arguments, name) is not None for name in PRUNING_FLAGS):
            raise ValueError(
                f"{arguments.model} is a {kind!r} model, which leanvlm can neither show images nor prune. "
                f"Leave those flags out, or use one of: {', '.join(family.name for family in FAMILIES)}."
            )
        return *_load_causal(source, arguments), {}
    config = load_config(source)
    settings, processor = chosen_settings(config, arguments), load_processor(source)
    _require_fitting_variants(array, sizes, processor, config.text_config.max_position_embeddings)
    images: dict[str, Any] = {name: read_image(file, allow_urls=arguments.allow_urls) for name, file in files.items()}
    for name, budget in budgets.items():
        own = Namespace(**dict.fromkeys(PRUNING_FLAGS) | {"pruning": budget})
        images[name] = PrunedImage(images[name], chosen_settings(config, own))
    return Loader.from_flags(source, config, arguments).load(settings), processor, images


def _require_fitting_variants(
    array: PromptArray, sizes: dict[str, tuple[int, int] | None], processor: ProcessorMixin, context: int
) -> None:
    """From the headers alone."""
    for variant in set(array.variants):
        shown = [size for piece in variant if isinstance(piece, Placeholder) and (size := sizes[piece.name])]
        if not is_quickly_read(shown) and (tokens := least_tokens(processor, shown)) > context:
            raise ValueError(
                f"By its images alone, a variant has {tokens} tokens, and the model reads {context}. Give fewer images."
            )


def _load_causal(source: Source, arguments: Namespace) -> tuple[Any, Any]:
    with valid_config():
        config = from_pretrained(AutoConfig, source, trust_remote_code=False)
    if type(config) not in AutoModelForCausalLM._model_mapping or config.is_encoder_decoder:
        raise ValueError(f"{arguments.model} is a {config.model_type!r} model. Give a causal language model.")
    tokenizer = from_pretrained(AutoTokenizer, source, trust_remote_code=False)
    if not tokenizer.vocab_size:
        raise ValueError(f"{arguments.model} has no tokenizer. Save one beside the weights.")
    # Merging takes differences of logits, and those of models trained in float32 can be too large for half precision.
    if arguments.dtype == "auto" and config.dtype in (None, torch.float32):
        arguments = Namespace(**vars(arguments) | {"dtype": "float32"})
    loader = Loader.from_flags(source, config, arguments)
    model, _ = load_exactly(AutoModelForCausalLM, source, may_hold_more=True, trust_remote_code=False, **loader.options)
    return loader.checked(model), tokenizer
