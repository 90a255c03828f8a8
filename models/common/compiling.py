"""Which models compile, and where one keeps its graphs."""

from typing import Any

from transformers import CompileConfig

from ..decoder.pruning_decoder import linear_layers
from ..graphs import Graphs


def compile_obstacle(model: Any) -> str | None:
    """What keeps the model's passes from being graphs of fixed shapes, if anything does."""
    text, quantizer = model.config.get_text_config(), getattr(model, "hf_quantizer", None)
    places = {*getattr(model, "hf_device_map", {}).values()}
    obstacles = {
        "it is spread over several devices": len(places) > 1 or "disk" in places or (model.tp_size or 1) > 1,
        "its quantized layers do not compile": quantizer is not None and not quantizer.is_compileable,
        "it has linear attention": bool(linear_layers(text)),
        "its experts get different numbers of tokens": bool(getattr(text, "num_experts", 0)),
        "its rotation changes with the length": has_changing_rope(text),
        "its attention is not sdpa": text._attn_implementation != "sdpa",
        "it is in training mode": model.training,
        "its layers are not known to be Llama's": not getattr(model.get_decoder(), "has_lean_blocks", False),
    }
    return next((cause for cause, holds in obstacles.items() if holds), None)


def has_changing_rope(text_config: object) -> bool:
    """Such a rotation follows the batch's longest row, which it reads on the host."""
    return (getattr(text_config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope")


def graphs_of(model: Any, config: CompileConfig) -> Graphs:
    """Those of its latest config, for its weights as they are now."""
    graphs = vars(model).get("_graphs")
    if graphs is None or graphs.config != config:
        graphs = vars(model)["_graphs"] = Graphs(config)
    graphs.follow(model)
    return graphs
