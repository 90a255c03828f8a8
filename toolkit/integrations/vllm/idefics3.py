"""Idefics3 and SmolVLM in vLLM. The processor chooses each image's tiles, and the encoder merges their patches."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import BatchFeature
from vllm.model_executor.models import idefics3, smolvlm
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalFieldConfig
from vllm.multimodal.processing import PromptReplacement, PromptUpdateDetails

from leanvlm.models.idefics3.merging_tower import RunsGroups
from leanvlm.models.idefics3.tile_encoding import TileEncoder, retiled
from leanvlm.models.idefics3.tile_grids import ImageTiles
from leanvlm.models.idefics3.tile_layout import read_layouts
from leanvlm.models.vision.group_layers import attend, fast_gelu
from leanvlm.models.vision.tile_batches import TileBatches
from leanvlm.models.vision.tower_settings import TowerSettings
from leanvlm.processors.grid_choice import NOT_CHOSEN
from leanvlm.processors.processing_idefics3 import choosing_tiles
from leanvlm.utils.checks import InputError

from .common import PruningInfo, PruningModel

SPECKS = 0.02  # of the pixels


class TileProcessor:
    """Goes before vLLM's. It adds `tile_choices`: each image's rows and columns, and whether it is a scene."""

    info: Any

    def _call_hf_processor(self, hf_data: Mapping[str, Any], hf_kwargs: Mapping[str, object]) -> BatchFeature:
        tower = self.info.pruning.settings.tower or TowerSettings()
        edge = self.info.get_hf_config().vision_config.image_size
        stock, images = self.info.get_hf_processor(**hf_kwargs), []
        processor = choosing_tiles(stock, tower if tower.in_processor else None, edge)
        for image in hf_data["images"]:
            own = self.info.ctx.call_hf_processor(processor, {"text": stock.image_token, "images": [image]}, hf_kwargs)
            if own["pixel_values"].shape[-2:] != (edge, edge):
                raise InputError(f"The vision encoder takes tiles of {edge} pixels. Leave max_image_size as it is.")
            entry = own["tile_grids"][0, 0].tolist() if "tile_grids" in own else NOT_CHOSEN
            images += retiled(
                [own["pixel_values"][0]], [ImageTiles(_grid_of(stock, own["input_ids"][0]), entry)], tower
            )
        tiles, choices = [one.tiles for one in images], torch.tensor([[*one.grid, one.is_scene] for one in images])
        counts = torch.tensor([*map(len, tiles)])
        return BatchFeature({"pixel_values": torch.cat(tiles), "num_patches": counts, "tile_choices": choices})

    def _postprocess_hf_mm_data(self, mm_data: object, hf_kwargs: object, processed_data: BatchFeature) -> BatchFeature:
        return processed_data

    def _get_mm_fields_config(self, hf_inputs: BatchFeature, hf_processor_mm_kwargs: object) -> dict[str, object]:
        fields = super()._get_mm_fields_config(hf_inputs, hf_processor_mm_kwargs)  # type: ignore[misc]
        return {**fields, "tile_choices": MultiModalFieldConfig.batched("image", keep_on_cpu=True)}

    def _get_prompt_updates(self, mm_items: object, hf_processor_mm_kwargs: Any, out_mm_kwargs: Any) -> list[object]:
        processor = self.info.get_hf_processor(**hf_processor_mm_kwargs)

        def replacement(index: int) -> object:
            rows, columns, _ = out_mm_kwargs["image"][index]["tile_choices"].data.tolist()
            text = processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
            ids = self.info.get_tokenizer().encode(text, add_special_tokens=False)
            return PromptUpdateDetails.select_token_id(ids, processor.image_token_id)

        return [PromptReplacement(modality="image", target=[processor.image_token_id], replacement=replacement)]


def _grid_of(processor: Any, ids: Tensor) -> tuple[int, int]:
    visual = ids[None] == processor.image_token_id
    return read_layouts(ids[None], visual, processor.image_seq_len)[0][0].grid


class GroupTower(RunsGroups):
    """vLLM's encoder, as `TileEncoder` calls one."""

    def __init__(self, tower: Any) -> None:
        self.config, self.embeddings, self.post_layernorm = tower.config, tower.embeddings, tower.post_layernorm
        self.encoder = SimpleNamespace(layers=[partial(_run_layer, layer) for layer in tower.encoder.layers])


def _run_layer(layer: Any, states: Tensor, _: None, tile_batches: TileBatches) -> Tensor:
    """vLLM's linear layers also return their bias, and have the three projections in one."""
    attention, mlp = layer.self_attn, layer.mlp
    projected = attention.qkv_proj(layer.layer_norm1(states))[0][0].unflatten(1, (3, -1, attention.head_dim))
    mixed = tile_batches.attend(partial(attend, scale=attention.scale), *projected.unbind(1))
    states = states + attention.out_proj(mixed.flatten(1)[None])[0]
    activation = fast_gelu if states.is_cpu and mlp.config.hidden_act == "gelu_pytorch_tanh" else mlp.activation_fn
    return states + mlp.fc2(activation(mlp.fc1(layer.layer_norm2(states))[0]))[0]


class TiledModel(PruningModel):
    config: Any
    model: Any

    def embed_multimodal(self, **inputs: Any) -> Sequence[Tensor]:
        if inputs.get("pixel_values") is None:
            return super().embed_multimodal(**inputs)  # type: ignore[misc]
        tower: Any = GroupTower(self.model.vision_model)
        depth, choices = self.config.text_config.num_hidden_layers, inputs["tile_choices"].tolist()
        encoder = TileEncoder(tower, self.model.connector, self.pruning.encoder, self.model.image_seq_len, depth)
        rows = [[ImageTiles((own[0], own[1]), [*own, 1])] for own in choices]
        return encoder.encode(inputs["pixel_values"], rows).pooler_output


class Idefics3Info(PruningInfo, idefics3.Idefics3ProcessingInfo):
    pass


class SmolVLMInfo(PruningInfo, smolvlm.SmolVLMProcessingInfo):
    pass


class Processor(TileProcessor, idefics3.Idefics3MultiModalProcessor):
    pass


class DummyInputs(idefics3.Idefics3DummyInputsBuilder):
    def _get_dummy_images(self, *, width: int, height: int, **options: object) -> list[Image.Image]:
        """vLLM sizes its memory by these. A large page with specks all over keeps every tile and every patch."""
        edge = self.info.get_hf_processor().image_processor.size["longest_edge"]
        plain, random = super()._get_dummy_images(width=edge, height=edge, **options), np.random.default_rng(0)
        return [Image.fromarray(random.random((one.height, one.width)) > SPECKS).convert("RGB") for one in plain]


@MULTIMODAL_REGISTRY.register_processor(Processor, info=Idefics3Info, dummy_inputs=DummyInputs)
class LeanIdefics3ForConditionalGeneration(TiledModel, idefics3.Idefics3ForConditionalGeneration):
    pass


@MULTIMODAL_REGISTRY.register_processor(Processor, info=SmolVLMInfo, dummy_inputs=DummyInputs)
class LeanSmolVLMForConditionalGeneration(TiledModel, smolvlm.SmolVLMForConditionalGeneration):
    pass
