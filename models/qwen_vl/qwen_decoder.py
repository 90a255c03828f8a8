"""A pruning language model whose positions have three axes.

After an image, positions are behind the count of tokens. The stock classes keep that gap on the model, where the next
call overwrites it. Here it is in the cache's record, also when nothing is pruned.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache, GenerationMixin
from transformers.modeling_outputs import BaseModelOutputWithPast

from ...utils.checks import InputError
from ..common.generation_pruned import PrunedGenerationMixin
from ..common.modeling_pruned import ModelInputs
from ..decoder.batch_layout import is_mrope, mrope_position_ids
from ..decoder.pruned_cache import adopt, cached_tokens, is_dynamic
from ..decoder.pruned_pass import DecoderInputs, MediaTokens, PrunedPass
from ..decoder.pruning_decoder import PruningDecoder, embed
from ..vision.image_output import field_in_columns


class QwenVLDecoder(PruningDecoder):
    def run_stock(self, inputs: DecoderInputs, media: MediaTokens, **kwargs: object) -> BaseModelOutputWithPast:
        cache, given, mask = inputs.cache, inputs.position_ids, inputs.attention_mask
        can_record = (cache is None or is_dynamic(cache)) and (mask is None or getattr(mask, "ndim", None) == 2)
        if cache is not None and not is_dynamic(cache) and given is None and cache.get_seq_length() > 0:
            raise InputError(
                f"A {type(cache).__name__} does not record where the images left the positions. "
                "Pass position_ids with three axes, or use generate or the default cache."
            )
        if not (can_record if is_mrope(given) else media.mrope_offsets is not None):
            return super().run_stock(inputs, media, **kwargs)
        embeddings = embed(self.embed_tokens, inputs.input_ids, inputs.inputs_embeds)
        if mask is not None and getattr(mask, "ndim", None) != 2:
            raise InputError("With a 4-D attention_mask, pass position_ids with three axes: padding cannot be found.")
        run = PrunedPass(self.config, embeddings, inputs, media)
        if not is_mrope(given) and run.axes is not None:
            inputs = inputs._replace(position_ids=run.axes if run.real is None else run.axes * run.real)
        outputs = super().run_stock(inputs, media, **kwargs)
        if can_record and outputs.cache is not None:
            past, new = run.first_past, run.layout.metadata
            adopt(outputs.cache, self.config.num_hidden_layers, past.followed_by(new) if past else new)
        return outputs


class DeepstackDecoder(QwenVLDecoder):
    """The vision encoder adds features after the first layers."""

    def run_stock(self, inputs: DecoderInputs, media: MediaTokens, **kwargs: object) -> BaseModelOutputWithPast:
        if media.deepstack_features is not None:
            by_layer = media.deepstack_features[media.visual].split(self.config.hidden_size, dim=1)
            kwargs |= {"visual_pos_masks": media.visual, "deepstack_visual_embeds": by_layer}
        return super().run_stock(inputs, media, **kwargs)


class QwenVLGenerationMixin(PrunedGenerationMixin):
    def _prepare_position_ids_for_generation(self, inputs_tensor: Tensor, model_kwargs: ModelInputs) -> Tensor:
        """Only count the tokens. The stock rule keeps state on the model, and needs the grids of earlier turns."""
        counted = GenerationMixin._prepare_position_ids_for_generation(self, inputs_tensor, model_kwargs)
        return self.continued(counted, model_kwargs)

    def _maybe_prepare_encoder_kwargs_for_generation(
        self, inputs_tensor: Tensor, model_kwargs: ModelInputs, *args: object, **kwargs: object
    ) -> ModelInputs:
        """An unpruned call may have a cache that keeps no record, or come in chunks, so it gets all axes here."""
        inputs = super()._maybe_prepare_encoder_kwargs_for_generation(inputs_tensor, model_kwargs, *args, **kwargs)
        call, counted = inputs.get("generate_call"), inputs.get("position_ids")
        if call is None or not call.is_stock or counted is None or is_mrope(counted):
            return inputs
        self._require_known_past(inputs_tensor, inputs.get("cache"))
        masks = self._unread(inputs_tensor, inputs)[1]
        mrope_offsets = field_in_columns("mrope_offsets", masks, inputs["mm_encoder_outputs"])
        if mrope_offsets is None:
            return inputs
        axes = mrope_position_ids(counted, pad(mrope_offsets, (0, 0, counted.shape[1] - mrope_offsets.shape[1], 0)))
        mask = inputs.get("attention_mask")
        return inputs | {"position_ids": axes if mask is None else axes * mask.long()}

    def _require_known_past(self, tokens: Tensor, cache: Cache | None) -> None:
        if cached_tokens(cache) and not is_dynamic(cache) and tokens.ndim == 2:
            masks = self.model.find_placeholders(tokens[:, : cached_tokens(cache)], None)
            if torch.stack([*masks.values()]).any():
                raise InputError(
                    f"A {type(cache).__name__} does not record where earlier images left the positions. "
                    "Use the default cache, or pass position_ids with three axes."
                )

    def _get_candidate_generator(self, *args: Any, **kwargs: Any) -> object:
        assistant = kwargs.get("assistant_model")
        if assistant is not None and assistant.config.model_type == self.config.stock_model_type:
            raise InputError("A stock assistant cannot read this model's encoded images. Load it with leanvlm.load.")
        return super()._get_candidate_generator(*args, **kwargs)
