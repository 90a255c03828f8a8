"""SmolVLM2, which is Idefics3 under other names. A video's frames come as images of one tile each."""

from transformers import GenerationConfig, SmolVLMForConditionalGeneration, SmolVLMModel
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector

from ..common.generation_pruned import PrunedGenerationMixin
from ..common.modeling_pruned import PrunedHead
from ..common.stock_likeness import forward_like
from ..idefics3.tiled_backbone import TiledBackbone
from .configuration_smolvlm import LeanSmolVLMConfig


class LeanSmolVLMModel(TiledBackbone, SmolVLMModel):
    """A `SmolVLMModel` that prunes. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    config: LeanSmolVLMConfig
    forward = forward_like(SmolVLMModel, further=["tile_grids"])
    connector_class = SmolVLMConnector


class LeanSmolVLMForConditionalGeneration(PrunedGenerationMixin, SmolVLMForConditionalGeneration, PrunedHead):
    """A `SmolVLMForConditionalGeneration` that prunes visual tokens by `config.pruning`."""

    config: LeanSmolVLMConfig
    closing_tokens = 1
    forward = forward_like(SmolVLMForConditionalGeneration, further=["tile_grids"])

    def __init__(self, config: LeanSmolVLMConfig) -> None:
        self.build(config, LeanSmolVLMModel)
        self.image_token_id, self.vocab_size = config.image_token_id, config.get_text_config().vocab_size
        self.model.get_decoder().generation_config = GenerationConfig.from_model_config(config)
