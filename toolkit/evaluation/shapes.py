"""Named architectures with random weights. Time and memory depend on a model's shape, not on what it has learnt."""

from typing import NamedTuple

import torch
from transformers import CLIPVisionConfig, LlamaConfig
from transformers.initialization import no_init_weights

from leanvlm.models.common.configuration_pruned import PrunedConfigMixin
from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.families import find_family
from leanvlm.models.idefics3.configuration_idefics3 import LeanIdefics3Config
from leanvlm.models.llava.configuration_llava import LeanLlavaConfig
from leanvlm.models.megrezo.configuration_megrezo import MegrezOConfig
from leanvlm.models.qwen3_vl.configuration_qwen3_vl import LeanQwen3VLConfig
from leanvlm.utils.checks import as_input_error

from ..storage.files import Json

POOL_SIZE = 1 << 24
SPARSEVLM = {"method": "sparsevlm"}


def _layers(width: int, mlp_width: int, depth: int, head_size: int, **others: int) -> Json:
    sizes = {"hidden_size": width, "intermediate_size": mlp_width, **others}
    return sizes | {"num_hidden_layers": depth, "num_attention_heads": width // head_size}


class Shape(NamedTuple):
    """LLaVA-1.5 at some width: 32 decoder layers, 24 encoder layers and 576 visual tokens. It runs SparseVLM."""

    width: int
    mlp_width: int
    tower_width: int
    image_size: tuple[int, int] | None = None  # to which the sample image is scaled

    def config(self) -> LeanLlavaConfig:
        text = _layers(self.width, self.mlp_width, 32, 128, vocab_size=32064, max_position_embeddings=4096)
        vision = _layers(self.tower_width, 4 * self.tower_width, 24, 64, image_size=336, patch_size=14)
        llama, tower = LlamaConfig(**text, rms_norm_eps=1e-5), CLIPVisionConfig(**vision)
        parts: Json = {"text_config": llama, "vision_config": tower, "image_token_index": 32000}
        return LeanLlavaConfig(**parts, dtype=torch.float16, pruning=SPARSEVLM)


class MegrezShape(NamedTuple):
    """Megrez-3B-Omni, whose encoders are the config's defaults. The image's size is that of its authors' speed test."""

    image_size: tuple[int, int] = (720, 1480)

    def config(self) -> MegrezOConfig:
        sizes = _layers(2560, 7168, 32, 64, num_key_value_heads=10)
        return MegrezOConfig(
            **sizes, vocab_size=122880, max_position_embeddings=4096, dtype=torch.bfloat16, pruning=SPARSEVLM
        )


class SmolVLMShape(NamedTuple):
    """SmolVLM-256M by default: tiles of 512 pixels, each of 1024 patches and 64 visual tokens. It runs `auto`."""

    width: int = 576
    depth: int = 30
    tower_width: int = 768
    tower_depth: int = 12
    image_size: tuple[int, int] | None = None

    def config(self) -> LeanIdefics3Config:
        text = _layers(self.width, 8 * self.width // 3, self.depth, 64, num_key_value_heads=self.width // 192)
        llama = LlamaConfig(**text, vocab_size=49280, max_position_embeddings=8192, rms_norm_eps=1e-5)
        tower = _layers(self.tower_width, 4 * self.tower_width, self.tower_depth, 64)
        parts: Json = {"text_config": llama, "vision_config": tower | {"image_size": 512, "patch_size": 16}}
        parts |= {"scale_factor": 4, "image_token_id": 1, "pad_token_id": 0}
        return LeanIdefics3Config(**parts, dtype=torch.bfloat16)


class Qwen3VLShape(NamedTuple):
    """Qwen3-VL-2B by default: a token for every 32 x 32 pixels. It runs PixelPrune."""

    width: int = 2048
    depth: int = 28
    tower_width: int = 1024
    tower_depth: int = 24
    image_size: tuple[int, int] | None = None

    def config(self) -> LeanQwen3VLConfig:
        rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
        text = _layers(self.width, 3 * self.width, self.depth, 128, num_key_value_heads=self.width // 256, head_dim=128)
        tower: Json = {"depth": self.tower_depth, "hidden_size": self.tower_width, "num_heads": self.tower_width // 64}
        tower |= {"intermediate_size": 4 * self.tower_width, "out_hidden_size": self.width}
        tower |= {"deepstack_visual_indexes": [quarter * self.tower_depth // 4 - 1 for quarter in (1, 2, 3)]}
        parts: Json = {"text_config": text | {"vocab_size": 151936, "rope_parameters": rope}, "vision_config": tower}
        return LeanQwen3VLConfig(
            **parts, tie_word_embeddings=True, dtype=torch.bfloat16, pruning={"method": "pixelprune"}
        )


SHAPES: dict[str, Shape | MegrezShape | SmolVLMShape | Qwen3VLShape] = {
    "llava-1.5-7b": Shape(4096, 11008, 1024),
    "llava-1.5-narrow": Shape(1024, 2752, 256),
    "llava-1.5-tiny": Shape(128, 128, 64),
    "megrez-3b": MegrezShape(),
    "smolvlm-256m": SmolVLMShape(),
    "smolvlm-tiny": SmolVLMShape(192, 2, 64, 1),
    "qwen3-vl-2b": Qwen3VLShape(),
    "qwen3-vl-tiny": Qwen3VLShape(256, 4, 64, 4),
}


@torch.no_grad()
def random_model(config: PrunedConfigMixin, device: torch.device, dtype: torch.dtype) -> PrunedHead:
    """Weights are slices of one seeded pool, since drawing seven billion numbers would take minutes."""
    with no_init_weights(), device, as_input_error("This shape cannot be built with these options"):
        model = find_family(config.model_type).model._from_config(config, dtype=dtype)
    model.tie_weights()
    generator = torch.Generator().manual_seed(0)
    pool = (0.02 * torch.randn(2 * POOL_SIZE, generator=generator)).to(device, dtype)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.fill_(name.endswith("weight"))  # norms' scales are 1, biases 0
            continue
        for part in weight.view(-1).split(POOL_SIZE):
            start = int(torch.randint(POOL_SIZE, (), generator=generator))
            part.copy_(pool[start : start + len(part)])
    return model.eval()
