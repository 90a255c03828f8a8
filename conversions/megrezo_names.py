"""The names of Megrez-O's tensors in the original layout, and ours for them."""

import re
from typing import Any

RENAMED = {
    r"llm\.model\.": "model.language_model.",
    r"llm\.lm_head\.": "lm_head.",
    r"vision\.vpm\.": "model.vision_tower.",
    r"vision\.resampler\.": "model.resampler.",
    r"audio\.audio\.proj\.": "model.audio_projector.",
    r"audio\.audio\.audio_bos_eos_token\.": "model.audio_ends.",
    r"audio\.audio\.positional_embedding$": "model.audio_tower.embed_positions.weight",
    r"audio\.audio\.ln_post\.": "model.audio_tower.layer_norm.",
    r"audio\.audio\.(conv[12])\.": r"model.audio_tower.\1.",
    **{
        rf"audio\.audio\.blocks\.(\d+)\.{re.escape(old)}\.": rf"model.audio_tower.layers.\1.{new}."
        for old, new in {
            "attn.query": "self_attn.q_proj",
            "attn.key": "self_attn.k_proj",
            "attn.value": "self_attn.v_proj",
            "attn.out": "self_attn.out_proj",
            "attn_ln": "self_attn_layer_norm",
            "mlp.0": "fc1",
            "mlp.2": "fc2",
            "mlp_ln": "final_layer_norm",
        }.items()
    },
}
COMPUTED = re.compile(
    r"\.(rotary_emb\.(inv_freq|cos_cached|sin_cached)|resampler\.pos_embed|embeddings\.position_ids)$"
)


def our_name(name: str) -> str | None:
    """None for a name that the original layout does not have."""
    for old, new in RENAMED.items():
        if match := re.match(old, name):
            return match.expand(new) + name[match.end() :]
    return None


def is_unused(name: str, config: Any) -> bool:
    """Tables that the model computes itself, and the layer that `drop_vision_last_layer` leaves out."""
    last_layer = f"vision.vpm.encoder.layers.{config.vision_config.num_hidden_layers - 1}."
    return bool(COMPUTED.search(name)) or (config.drop_vision_last_layer and name.startswith(last_layer))
