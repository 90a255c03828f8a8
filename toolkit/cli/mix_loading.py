"""Opening what `mix` runs: one of our models with its images, or any causal model."""

from collections.abc import Mapping

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, ProcessorMixin

from leanvlm.conversions.hub_source import Source, from_pretrained
from leanvlm.conversions.loading import RETRIEVERS, load_config, load_exactly, read_config, valid_config
from leanvlm.generation.expansion import PromptArray
from leanvlm.generation.generator import Images
from leanvlm.generation.image_operands import PrunedImage
from leanvlm.generation.lexing import Placeholder
from leanvlm.models.families import FAMILIES
from leanvlm.processors.control_tokens import TextProcessor
from leanvlm.processors.media.image_limits import is_quickly_read, least_tokens, require_few_pixels
from leanvlm.processors.media.image_reading import header_size, read_image
from leanvlm.utils.checks import InputError, as_input_error

from ..engine.engine import Engine
from ..runtime.loader import Loader
from ..runtime.pruning_choice import PruningChoice


def load_for_mixing(
    source: Source,
    loader: Loader,
    choice: PruningChoice,
    array: PromptArray,
    files: Mapping[str, str],
    own_pruning: Mapping[str, str],
    allow_urls: bool,
) -> tuple[PreTrainedModel, TextProcessor, Images]:
    """The model, its processor or tokenizer, and the images of `files`. The weights are read last."""
    sizes = {name: header_size(file) for name, file in files.items()}
    require_few_pixels(files.values())
    kind = read_config(source).get("model_type")
    if kind not in RETRIEVERS and not any(kind in (family.name, family.config.model_type) for family in FAMILIES):
        if files or any(vars(choice).values()):
            raise InputError(
                f"{source} is a {kind!r} model, which leanvlm can neither show images nor prune. "
                f"Leave those flags out, or use one of: {', '.join(family.name for family in FAMILIES)}."
            )
        return *_load_causal(source, loader), {}
    engine = Engine(source, choice.one(config := load_config(source)), lazy=True, loader=loader)
    _require_fitting_variants(array, sizes, engine.processor, engine.context)
    images = {name: read_image(file, allow_urls=allow_urls) for name, file in files.items()}
    settings = {name: PruningChoice(sources=[own]).one(config) for name, own in own_pruning.items()}
    pruned = {name: PrunedImage(images[name], own) for name, own in settings.items()}
    return engine.model, engine.processor, {**images, **pruned}


def _require_fitting_variants(
    array: PromptArray, sizes: dict[str, tuple[int, int] | None], processor: ProcessorMixin, context: int
) -> None:
    """From the headers alone."""
    for variant in set(array.variants):
        shown = [size for piece in variant if isinstance(piece, Placeholder) and (size := sizes[piece.name])]
        if not is_quickly_read(shown) and (tokens := least_tokens(processor, shown)) > context:
            raise InputError(
                f"By its images alone, a variant has {tokens} tokens, and the model reads {context}. Give fewer images."
            )


def _load_causal(source: Source, loader: Loader) -> tuple[PreTrainedModel, transformers.PreTrainedTokenizerBase]:
    with valid_config():
        config = from_pretrained(AutoConfig, source, trust_remote_code=False)
    if type(config) not in AutoModelForCausalLM._model_mapping or config.is_encoder_decoder:
        raise InputError(f"{source} is a {config.model_type!r} model. Give a causal language model.")
    with as_input_error(f"The tokenizer of {source} does not load"):
        tokenizer = from_pretrained(AutoTokenizer, source, trust_remote_code=False)
    if not tokenizer.vocab_size:
        raise InputError(f"{source} has no tokenizer. Save one beside the weights.")
    # Merging takes differences of logits, and those of models trained in float32 can be too large for half precision.
    if loader.dtype == "auto" and config.dtype in (None, torch.float32):
        device = None if "device_map" in loader.options else loader.device
        loader = Loader(device, torch.float32, quantize=loader.quantize, **loader.options)

    def read(source: Source, **options: object) -> PreTrainedModel:
        return load_exactly(AutoModelForCausalLM, source, may_hold_more=True, trust_remote_code=False, **options)[0]

    return loader.load(source, loader.dtype_for(config), read=read), tokenizer
