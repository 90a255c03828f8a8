"""The decode loop of prompt arrays, as `model.generate(..., custom_generate=merged_decoding)`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..utils.checks import InputError
from .distributions import OVERLAP_FACTOR, Merger
from .expansion import PromptArray
from .model_facts import CausalLM
from .sampling import Decoder, streaming


@dataclass
class PreparedBatch:
    """The batch that `generate` prepared, with each variant repeated once per returned sequence."""

    model: CausalLM
    ids: Tensor
    config: GenerationConfig
    options: dict[str, object]  # `generate`'s keywords for the model
    variants: int

    def start(self) -> Tensor:
        return self._logits(self.model._prefill(self.ids, self.config, self.options))

    def step(self, tokens: Tensor) -> Tensor:
        self.ids = torch.cat([self.ids, tokens.repeat(self.variants)[:, None]], 1)
        uncached = 1 if self.options["use_cache"] else None
        inputs = self.model.prepare_inputs_for_generation(self.ids, next_sequence_length=uncached, **self.options)
        return self._logits(self.model(**inputs, return_dict=True))

    def _logits(self, outputs: CausalLMOutputWithPast) -> Tensor:
        self.options = self.model._update_model_kwargs_for_generation(outputs, self.options)
        return outputs.logits[:, -1].unflatten(0, (self.variants, -1))

    def for_sequences(self, rule: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
        """Adapt a logits processor or stopping criterion built for the whole batch. Variant 0's result is used."""

        def on_whole_batch(ids: Tensor, scores: Tensor) -> Tensor:
            whole = torch.cat([self.ids, ids[:, self.ids.shape[1] :].repeat(self.variants, 1)], 1)
            return rule(whole, scores.repeat(self.variants, 1))[: len(ids)]

        return on_whole_batch


def merged_decoding(
    model: CausalLM,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    prompt_array: PromptArray | None = None,
    overlap_factor: float = OVERLAP_FACTOR,
    plausibility: float | None = None,
    merged_streamer: BaseStreamer | None = None,
    **model_kwargs: object,
) -> Tensor | GenerateDecoderOnlyOutput:
    """Decode from the merge of a left-padded batch's rows, which are the variants of `prompt_array`.

    Each returned sequence is row 0 followed by the new tokens. With `return_dict_in_generate`, `logits` holds the
    merged log-probabilities. `generate` does not pass `streamer` on, so give it as `merged_streamer`.
    """
    sequences = generation_config.num_return_sequences
    with streaming(merged_streamer, sequences):
        array = _checked(prompt_array, len(input_ids) // sequences, generation_config)
        batch = PreparedBatch(model, input_ids, generation_config, model_kwargs, len(array.variants))
        pad = None if generation_config._pad_token_tensor is None else int(generation_config._pad_token_tensor)
        merge = Merger(array.operations, overlap_factor, plausibility)
        process, is_done = batch.for_sequences(logits_processor), batch.for_sequences(stopping_criteria)
        decoder = Decoder(merge, process, is_done, generation_config.do_sample, pad, merged_streamer)
        wanted = [name for name in ("scores", "logits") if getattr(generation_config, f"output_{name}")]
        records: dict[str, tuple[Tensor, ...]] = dict.fromkeys(wanted, ())
        for ids, merged, scores in decoder.steps(batch, input_ids[:sequences]):  # noqa: B007 - the last ids are returned
            records = {name: (*own, scores if name == "scores" else merged) for name, own in records.items()}
    if not generation_config.return_dict_in_generate:
        return ids
    return GenerateDecoderOnlyOutput(sequences=ids, cache=batch.options.get("cache"), **records)


def _checked(array: object, rows: int, config: GenerationConfig) -> PromptArray:
    if not isinstance(array, PromptArray):
        raise InputError("merged_decoding needs to know the formula. Pass prompt_array=leanvlm.expand(prompt).")
    if config.num_beams > 1:
        raise InputError("merged_decoding has no beam search. Set num_beams=1.")
    if rows != len(array.variants):
        raise InputError(
            f"The prompt array has {len(array.variants)} variants, and the batch {rows} rows. Give one each."
        )
    if config.output_attentions or config.output_hidden_states:
        raise InputError("merged_decoding returns no attentions or hidden states. Leave those options out.")
    return array
