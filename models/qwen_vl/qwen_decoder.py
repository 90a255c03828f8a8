"""A pruning language model whose positions have three axes.

After an image, positions are behind the count of tokens. The stock classes keep that gap on the model, where the next
call overwrites it. Here it is in the cache's record, also when nothing is pruned.
"""

from typing import Any

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast

from ..llama.position_axes import has_axes
from ..llama.pruned_cache import adopt, is_dynamic
from ..llama.pruned_pass import PrunedPass
from ..llama.pruning_decoder import PruningDecoder, embed


class QwenVLDecoder(PruningDecoder):
    def run_stock(
        self, inputs: dict[str, Any], visual: Tensor | None, places: Tensor | None, later_features: Tensor | None
    ) -> BaseModelOutputWithPast:
        cache, given, mask = inputs["cache"], inputs["position_ids"], inputs["attention_mask"]
        can_record = (cache is None or is_dynamic(cache)) and (mask is None or getattr(mask, "ndim", None) == 2)
        if cache is not None and not is_dynamic(cache) and given is None and cache.get_seq_length() > 0:
            raise ValueError(
                f"A {type(cache).__name__} does not record where the images left the positions. "
                "Pass position_ids with three axes, or use generate or the default cache."
            )
        if not (can_record if has_axes(given) else places is not None):
            return super().run_stock(inputs, visual, places, later_features)
        embeddings = embed(self.embed_tokens, inputs["input_ids"], inputs["inputs_embeds"])
        if mask is not None and getattr(mask, "ndim", None) != 2:
            raise ValueError("With a 4-D attention_mask, pass position_ids with three axes: padding cannot be found.")
        run = PrunedPass(self.config, embeddings, mask, given, cache, places)
        if not has_axes(given) and run.axes is not None:
            inputs = inputs | {"position_ids": run.axes if run.real is None else run.axes * run.real}
        outputs = super().run_stock(inputs, visual, places, later_features)
        if can_record and outputs.cache is not None:
            slots = run.layout.slots if run.first_past is None else run.first_past.followed_by(run.layout.slots)
            adopt(outputs.cache, self.config.num_hidden_layers, slots)
        return outputs
