"""Which settings vLLM can follow. It fixes an image's token count in the processor, and all layers share one layout."""

import json
from dataclasses import replace

from transformers import PreTrainedConfig

from leanvlm.models.common.configuration_pruned import PrunedConfigMixin
from leanvlm.models.families import find_family
from leanvlm.models.pruning.budget import mean_tokens
from leanvlm.models.pruning.settings import MANY_TOKENS, Fields, ResolvedPruning
from leanvlm.utils.checks import InputError

FOR_LLAVA = ("visionzip", "divprune")


def followed_pruning(hf_config: PreTrainedConfig) -> ResolvedPruning:
    """A converted repository's settings, or for a stock checkpoint `auto` or the `pruning` among its overrides."""
    config: PrunedConfigMixin = find_family(hf_config.model_type).config.from_stock(hf_config)
    pruning = config.resolve_pruning()
    if reason := _obstacle(config, pruning):
        nearest = json.dumps({"pruning": _nearest(config, pruning)})
        raise InputError(f"{reason} The nearest that it can follow: --hf-overrides '{nearest}'")
    return pruning


def _obstacle(config: PrunedConfigMixin, pruning: ResolvedPruning) -> str | None:
    settings, method = pruning.settings, f"Method {pruning.settings.method!r}"
    if pruning.chooses_between_layers("image", config.text_config.num_hidden_layers):
        return f"{method} drops tokens between the language model's layers, and in vLLM all layers have the same ones."
    if pruning.tokens is not None and (config.stock_model_type != "llava" or settings.method not in FOR_LLAVA):
        return (
            f"{method} chooses after the vision encoder. vLLM follows that only for LLaVA's {' and '.join(FOR_LLAVA)}."
        )
    if pruning.tokens is not None and not settings.renumber_positions:
        return "renumber_positions is false, and vLLM gives this model's tokens consecutive positions."
    if config.uses_mrope and settings.tower and settings.tower.reuse_below:
        return "reuse_below is for video, which vLLM encodes with its own code."
    if config.uses_mrope and settings.tower and settings.tower.tiles:
        return "vLLM scales this model's images down by itself, with max_pixels in --mm-processor-kwargs."
    return None


def _nearest(config: PrunedConfigMixin, pruning: ResolvedPruning) -> Fields:
    settings, depth = pruning.settings, config.text_config.num_hidden_layers
    if config.stock_model_type == "llava":
        keep = mean_tokens(settings.plan(MANY_TOKENS, depth), MANY_TOKENS, depth) / MANY_TOKENS
        return {"method": settings.method if settings.method in FOR_LLAVA else "visionzip", "keep": round(keep, 2)}
    if config.uses_mrope:
        tower = settings.tower and replace(settings.tower, reuse_below=0.0)
        return {"method": "pixelprune", "threshold": tower.pixelprune_threshold if tower else 0.0}
    return {"method": "auto"} | ({"tower": settings.tower.to_dict()} if settings.tower else {})
