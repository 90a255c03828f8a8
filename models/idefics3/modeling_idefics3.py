"""Idefics3 and SmolVLM with a vision encoder that saves work and a pruning language model."""

from transformers import Idefics3ForConditionalGeneration, Idefics3Model
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

from ..common.generation_pruned import PrunedGenerationMixin
from ..common.modeling_pruned import PrunedHead
from ..common.stock_likeness import forward_like
from .configuration_idefics3 import LeanIdefics3Config
from .tiled_backbone import TiledBackbone


class LeanIdefics3Model(TiledBackbone, Idefics3Model):
    """An `Idefics3Model` that prunes. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    config: LeanIdefics3Config
    forward = forward_like(Idefics3Model, further=["tile_grids"])
    connector_class = Idefics3Connector


class LeanIdefics3ForConditionalGeneration(PrunedGenerationMixin, Idefics3ForConditionalGeneration, PrunedHead):
    """An `Idefics3ForConditionalGeneration` that prunes visual tokens by `config.pruning`."""

    config: LeanIdefics3Config
    closing_tokens = 1
    forward = forward_like(Idefics3ForConditionalGeneration, further=["tile_grids"])

    def __init__(self, config: LeanIdefics3Config) -> None:
        self.build(config, LeanIdefics3Model)
        self.image_token_id, self.vocab_size = config.image_token_id, config.get_text_config().vocab_size
