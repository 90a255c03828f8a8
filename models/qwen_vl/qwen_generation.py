"""What `generate` must know of positions on three axes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import GenerationMixin

from ..common.generation_pruned import PrunedGenerationMixin, cached_tokens
from ..common.image_output import field_in_columns
from ..llama.position_axes import axes_of, has_axes
from ..llama.pruned_cache import is_dynamic


class QwenVLGenerationMixin(PrunedGenerationMixin):
    def _prepare_position_ids_for_generation(self, inputs_tensor: Tensor, model_kwargs: dict[str, Any]) -> Tensor:
        """Only count the tokens. The stock rule keeps state on the model, and needs the grids of earlier turns."""
        counted = GenerationMixin._prepare_position_ids_for_generation(self, inputs_tensor, model_kwargs)
        return self.continued(counted, model_kwargs)

    def _maybe_prepare_encoder_kwargs_for_generation(
        self, inputs_tensor: Tensor, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        """An unpruned call may have a cache that keeps no record, or come in chunks, so it gets all axes here."""
        inputs = super()._maybe_prepare_encoder_kwargs_for_generation(inputs_tensor, model_kwargs, *args, **kwargs)
        call, counted = inputs.get("generate_call"), inputs.get("position_ids")
        if call is None or not call.is_stock or counted is None or has_axes(counted):
            return inputs
        self._require_known_past(inputs_tensor, inputs.get("cache"))
        places = field_in_columns("places", self._unread(inputs_tensor, inputs)[1], inputs["mm_encoder_outputs"])
        if places is None:
            return inputs
        axes = axes_of(counted, pad(places, (0, 0, counted.shape[1] - places.shape[1], 0)))
        mask = inputs.get("attention_mask")
        return inputs | {"position_ids": axes if mask is None else axes * mask.long()}

    def _require_known_past(self, tokens: Tensor, cache: Any) -> None:
        if cached_tokens(cache) and not is_dynamic(cache) and tokens.ndim == 2:
            marks = self.model.find_placeholders(tokens[:, : cached_tokens(cache)], None)
            if torch.stack([*marks.values()]).any():
                raise ValueError(
                    f"A {type(cache).__name__} does not record where earlier images left the positions. "
                    "Use the default cache, or pass position_ids with three axes."
                )

    def _get_candidate_generator(self, *args: Any, **kwargs: Any) -> Any:
        assistant = kwargs.get("assistant_model")
        if assistant is not None and assistant.config.model_type == self.config.stock_model_type:
            raise ValueError("A stock assistant cannot read this model's encoded images. Load it with leanvlm.load.")
        return super()._get_candidate_generator(*args, **kwargs)
