"""When the engine decodes speculatively."""

from collections.abc import Mapping

from transformers import BatchFeature, PreTrainedTokenizerBase

from leanvlm.conversions.int8 import is_int8
from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.llama.pruning_decoder import linear_layers
from leanvlm.models.pruning.settings import PruningSettings

from .files import Json
from .hardware import device_of

LONG_ANSWER = 64  # the least `max_new_tokens` at which an answer is likely to repeat itself
DRAFT_CHARACTERS = 100_000  # more are not searched
# Any other option might act on each token as it comes, as a sampler or a grammar does, or bring its own cache.
PLAIN = {"do_sample", "num_beams", "use_cache", "max_new_tokens", "eos_token_id", "return_dict_in_generate", "streamer"}


def draft_options(
    model: PrunedHead,
    tokenizer: PreTrainedTokenizerBase,
    inputs: BatchFeature,
    settings: PruningSettings,
    draft: str | None,
    options: Json,
) -> dict[str, list[int]]:
    """What to add to a request's `generate` options.

    Unasked, only a CPU drafts, since an accelerator has its static cache, and the stock model's steps stay as they are.
    """
    if len(inputs["input_ids"]) > 1 or not _is_plain(options) or not _can_verify(model):
        return {}
    if draft is not None:
        text = " " + " ".join(draft[:DRAFT_CHARACTERS].split())  # an answer does not break its lines as a page does
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        placeholders = {getattr(model.config, f"{kind}_token_id") for kind in model.model.kinds}
        return {"draft_ids": [token for token in ids if token not in placeholders]}
    is_long = (options["max_new_tokens"] or 0) >= LONG_ANSWER
    return (
        {"draft_ids": []} if is_long and device_of(model).type == "cpu" and (settings.prunes or is_int8(model)) else {}
    )


def _is_plain(options: Mapping[str, object]) -> bool:
    is_greedy = not options["do_sample"] and options["num_beams"] == 1 and bool(options["use_cache"])
    return is_greedy and options.keys() <= PLAIN


def _can_verify(model: PrunedHead) -> bool:
    if linear_layers(model.config):  # their state cannot forget a rejected draft
        return False
    defaults = model.generation_config
    return not (defaults.stop_strings or defaults.cache_implementation or defaults.guidance_scale)
