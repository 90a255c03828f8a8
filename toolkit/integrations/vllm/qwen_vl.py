"""Qwen-VL in vLLM. The processor keeps the cells that PixelPrune cannot predict, and each keeps its position."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import BatchFeature
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.models import qwen2_5_vl, qwen3_5, qwen3_vl
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalFieldConfig

from leanvlm.models.batching import send
from leanvlm.models.qwen_vl.cell_encoding import choose_cells, patches_of, segments

from .common import NoisyImages, PruningInfo, PruningModel


class CellProcessor:
    """Goes before vLLM's. It adds `kept_cells`, a mask of each image's, and keeps the pixels of those alone."""

    info: Any

    def _postprocess_hf_mm_data(self, mm_data: object, hf_kwargs: object, processed_data: BatchFeature) -> BatchFeature:
        data = super()._postprocess_hf_mm_data(mm_data, hf_kwargs, processed_data)  # type: ignore[misc]
        tower, vision = self.info.pruning.settings.tower, self.info.get_hf_config().vision_config
        if tower and tower.pixelprune and "pixel_values" in data:
            kept = choose_cells(vision, data["pixel_values"], data["image_grid_thw"], False, tower).computed
            data["kept_cells"] = torch.from_numpy(kept)
            data["pixel_values"] = data["pixel_values"][kept.repeat(vision.spatial_merge_size**2)]
        return data

    def _get_mm_fields_config(self, hf_inputs: BatchFeature, hf_processor_mm_kwargs: object) -> Mapping[str, object]:
        fields = {**super()._get_mm_fields_config(hf_inputs, hf_processor_mm_kwargs)}  # type: ignore[misc]
        if "kept_cells" in hf_inputs:
            per_cell = self.info.get_hf_config().vision_config.spatial_merge_size ** 2
            cells = hf_inputs["image_grid_thw"].prod(1) // per_cell
            kept = torch.stack([own.sum() for own in hf_inputs["kept_cells"].split(cells.tolist())])
            fields["kept_cells"] = MultiModalFieldConfig.flat_from_sizes("image", cells, keep_on_cpu=True)
            fields["pixel_values"] = MultiModalFieldConfig.flat_from_sizes("image", kept * per_cell)
        return fields

    def _get_prompt_updates(self, mm_items: object, hf_processor_mm_kwargs: object, out_mm_kwargs: Any) -> list[Any]:
        updates = super()._get_prompt_updates(mm_items, hf_processor_mm_kwargs, out_mm_kwargs)  # type: ignore[misc]

        def shortened(update: Any) -> Any:
            def replacement(index: int) -> list[int]:
                item, tokens = out_mm_kwargs["image"][index], update.replacement(index)
                return tokens[: int(item["kept_cells"].data.sum())] if "kept_cells" in item else tokens

            return replace(update, replacement=replacement)

        return [shortened(one) if one.modality == "image" else one for one in updates]


class CellModel(PruningModel):
    visual: Any

    def _parse_and_validate_image_input(self, **inputs: Any) -> Any:
        if inputs.get("kept_cells") is None:
            return super()._parse_and_validate_image_input(**inputs)  # type: ignore[misc]
        return {name: inputs[name] for name in ("pixel_values", "image_grid_thw", "kept_cells")}

    def _process_image_input(self, image_input: Any) -> Sequence[Tensor]:
        if not isinstance(image_input, dict):
            return super()._process_image_input(image_input)  # type: ignore[misc]
        grids, kept = image_input["image_grid_thw"].cpu(), image_input["kept_cells"].cpu().numpy()
        counts = [int(kept[cells].sum()) for cells in segments(self.visual, grids)[2]]
        metadata = _metadata(self.visual, grids, kept)
        return self.visual(image_input["pixel_values"], grids.tolist(), encoder_metadata=metadata).split(counts)

    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: list[Any]) -> tuple[Tensor, int]:
        """Those that vLLM gives the whole prompt, less those of the cells that were left out."""
        tokens, features, is_kept = [*input_tokens], [], [True] * len(input_tokens)
        for feature in sorted(mm_features, key=lambda one: one.mm_position.offset):
            place = replace(feature.mm_position, offset=feature.mm_position.offset + len(tokens) - len(input_tokens))
            if "kept_cells" in feature.data:
                kept, span = feature.data["kept_cells"].data.tolist(), slice(place.offset, place.offset + place.length)
                tokens[span], is_kept[span] = tokens[span][:1] * len(kept), kept
                place = replace(place, length=len(kept))
            features.append(replace(feature, mm_position=place))
        positions, delta = super().get_mrope_input_positions(tokens, features)  # type: ignore[misc]
        return positions[:, torch.tensor(is_kept)], delta + len(tokens) - len(input_tokens)


def _metadata(tower: Any, grids: Tensor, kept: np.ndarray) -> dict[str, Any]:
    """What vLLM's encoder knows of each patch and each stretch of attention, for the kept cells."""
    metadata, per_cell = tower.prepare_encoder_metadata(grids.tolist()), tower.spatial_merge_size**2
    order, windows, frames = segments(tower, grids)
    patches = send(patches_of(np.flatnonzero(kept[order]), per_cell), tower.device)
    for name in metadata.keys() & {"pos_embeds", "rotary_pos_emb_cos", "rotary_pos_emb_sin"}:
        metadata[name] = metadata[name][patches]

    def stretches(cells: Sequence[np.ndarray], *names: str) -> dict[str, object]:
        ends = np.unique(np.cumsum([0, *(per_cell * kept[own].sum() for own in cells)])).astype(np.int32)
        backend, device, sizes = tower.attn_backend, tower.device, (tower.hidden_size, tower.tp_size)
        values = (
            MMEncoderAttention.maybe_recompute_cu_seqlens(
                backend, ends, *sizes, device, fp8_padded_hidden_size=tower.fp8_padded_hidden_size
            ),
            torch.tensor(MMEncoderAttention.compute_max_seqlen(backend, ends), dtype=torch.int32),
            MMEncoderAttention.maybe_compute_seq_lens(backend, ends, device),
        )
        return dict(zip(names, values, strict=True))

    if "window_index" not in metadata:
        return metadata | stretches(frames, "cu_seqlens", "max_seqlen", "sequence_lengths")
    by_window = (kept.cumsum() - 1)[order[kept[order]]]
    metadata["window_index"], metadata["reverse_indices"] = send(
        np.stack([by_window, by_window.argsort()]), tower.device
    )
    metadata |= stretches(frames, "cu_seqlens", "max_seqlen_full", "sequence_lengths_full")
    return metadata | stretches(windows, "cu_window_seqlens", "max_seqlen_window", "sequence_lengths_window")


def _register(processor: type, info: type, dummy_inputs: type) -> Any:
    return MULTIMODAL_REGISTRY.register_processor(
        type(f"Lean{processor.__name__}", (CellProcessor, processor), {}),
        info=type(f"Lean{info.__name__}", (PruningInfo, info), {}),
        dummy_inputs=type(f"Lean{dummy_inputs.__name__}", (NoisyImages, dummy_inputs), {}),
    )


@_register(
    qwen2_5_vl.Qwen2_5_VLMultiModalProcessor,
    qwen2_5_vl.Qwen2_5_VLProcessingInfo,
    qwen2_5_vl.Qwen2_5_VLDummyInputsBuilder,
)
class LeanQwen2_5_VLForConditionalGeneration(CellModel, qwen2_5_vl.Qwen2_5_VLForConditionalGeneration):
    pass


@_register(qwen3_vl.Qwen3VLMultiModalProcessor, qwen3_vl.Qwen3VLProcessingInfo, qwen3_vl.Qwen3VLDummyInputsBuilder)
class LeanQwen3VLForConditionalGeneration(CellModel, qwen3_vl.Qwen3VLForConditionalGeneration):
    pass


@_register(qwen3_vl.Qwen3VLMultiModalProcessor, qwen3_5.Qwen3_5ProcessingInfo, qwen3_vl.Qwen3VLDummyInputsBuilder)
class LeanQwen3_5ForConditionalGeneration(CellModel, qwen3_5.Qwen3_5ForConditionalGeneration):
    pass
