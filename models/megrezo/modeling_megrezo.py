"""Megrez-O: images, speech and text in, text out (Li et al., "Megrez-Omni Technical Report", arXiv 2502.15803)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache, GenerationConfig
from transformers.generation import BaseStreamer
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from ...processors.conversations import MessageDict, as_batch, image_sources
from ...processors.media.image_limits import require_fitting_images
from ...processors.media.input_limits import DEFAULT_LIMITS
from ...processors.processing_megrezo import MegrezOProcessor
from ...utils.checks import InputError
from ..common.generation_pruned import GenerateCall, PrunedGenerationMixin
from ..common.modeling_pruned import LeanCausalLMOutput, ModelInputs, PrunedHead
from ..common.own_processor import OwnProcessorMixin
from ..decoder.pruned_cache import cached_tokens
from ..pruning.methods import Pruning
from ..pruning.settings import NoPruning
from ..vision.image_output import EncoderOutputs, LeanImageOutput, repeat_rows, with_features
from .configuration_megrezo import MegrezOConfig
from .media_bounds import TEXT, Encoding, masks_of
from .megrezo_backbone import MegrezOModel, MegrezOPreTrainedModel

SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 100, "repetition_penalty": 1.2}  # as in the authors' demo


class MegrezO(PrunedGenerationMixin, OwnProcessorMixin, MegrezOPreTrainedModel, PrunedHead):
    """Megrez-O, which prunes by `config.pruning`. It takes the outputs of `MegrezOProcessor`."""

    model: MegrezOModel
    _tied_weights_keys = {"lm_head.weight": "model.language_model.embed_tokens.weight"}
    processor_class = MegrezOProcessor
    closing_tokens = 1

    def __init__(self, config: MegrezOConfig) -> None:
        self.build(config, MegrezOModel)
        self.loss_type = "ForCausalLM"

    def get_image_features(self, *args: Any, **kwargs: Any) -> LeanImageOutput:
        return self.model.get_image_features(*args, **kwargs)

    def get_audio_features(self, *args: Any, **kwargs: Any) -> LeanImageOutput:
        return self.model.get_audio_features(*args, **kwargs)

    def compose_embeddings(self, batch: Mapping[str, object]) -> tuple[Tensor, Tensor, Tensor | None]:
        """The ids, the embeddings with all media in place, and the positions. Nothing is pruned."""
        inputs = self.model.encoded(self.on_device(batch), NoPruning())
        embeddings = self.get_input_embeddings()(inputs["input_ids"])
        if inputs.get("mm_encoder_outputs"):
            masks = masks_of(inputs["mm_token_type_ids"].to(embeddings.device))
            embeddings, _ = with_features(embeddings, masks, inputs["mm_encoder_outputs"])
        return inputs["input_ids"], embeddings, inputs.get("position_ids")

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | Mapping[str, object] | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        image_encoding: Encoding | None = None,
        audio_encoding: Encoding | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        *,
        data: Mapping[str, object] | None = None,
        mm_encoder_outputs: EncoderOutputs | None = None,
        mm_token_type_ids: Tensor | None = None,
        pruning: Pruning | None = None,
        prompt_mask: Tensor | None = None,
        output_pruning: bool = False,
        **kwargs: Any,
    ) -> LeanCausalLMOutput:
        """Takes the processor's output as keywords, or whole: as `data` or as the first argument."""
        if isinstance(input_ids, Mapping):
            input_ids, data = None, input_ids
        inputs: ModelInputs = {"input_ids": input_ids, "inputs_embeds": inputs_embeds, "position_ids": position_ids}
        inputs |= {"image_encoding": image_encoding, "audio_encoding": audio_encoding, "attention_mask": attention_mask}
        inputs |= {"mm_encoder_outputs": mm_encoder_outputs, "mm_token_type_ids": mm_token_type_ids}
        inputs |= {"labels": labels, "shift_labels": kwargs.pop("shift_labels", None), "prompt_mask": prompt_mask}
        inputs |= {key: value for key, value in self.on_device(data or {}).items() if inputs.get(key, ...) is None}
        pruning = self.config.resolve_pruning(pruning)
        kwargs |= {"cache": cache, "logits_to_keep": logits_to_keep, "output_pruning": output_pruning}
        return self.pruned_forward(**self.model.encoded(inputs, pruning), pruning=pruning, **kwargs)

    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | Mapping[str, object] | None = None,
        generation_config: GenerationConfig | None = None,
        *args: object,
        data: Mapping[str, object] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Generate as usual, from the processor's output as keywords or whole. Also takes `pruning`."""
        if isinstance(inputs, Mapping):
            inputs, data = None, inputs
        kwargs = self.on_device(data or {}) | kwargs | ({} if inputs is None else {"input_ids": inputs})
        cached = cached_tokens(kwargs.get("cache", kwargs.get("past_key_values")))
        if (ids := kwargs.get("input_ids")) is not None:
            kwargs["input_ids"] = ids.long()  # the processor's are int32, which logits processors cannot index by
            if (mask := kwargs.get("attention_mask")) is not None:
                cached -= mask.shape[1] - ids.shape[1]  # the ids may leave out what is cached
        if kwargs.get("position_ids") is not None:
            kwargs["position_ids"] = kwargs["position_ids"].cummax(-1).values  # over padding on the right
        chunk = kwargs.get("prefill_chunk_size", (generation_config or self.generation_config).prefill_chunk_size)
        if chunk and any(kwargs.get(key) for key in ("image_encoding", "audio_encoding", "mm_encoder_outputs")):
            raise InputError("Megrez-O needs its media and the question in one pass. Leave out prefill_chunk_size.")
        kwargs = self.model.encoded(kwargs, kwargs.get("pruning"), cached)
        return super().generate(None, generation_config, *args, **kwargs)

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        *args: object,
        inputs_embeds: Tensor | None = None,
        generate_call: GenerateCall | None = None,
        **kwargs: Any,
    ) -> ModelInputs:
        """Drafted tokens are text. transformers gives them no type."""
        if (types := kwargs.get("mm_token_type_ids")) is not None:
            kwargs["mm_token_type_ids"] = pad(types, (0, max(0, input_ids.shape[1] - types.shape[1])), value=TEXT)
        kwargs |= {"inputs_embeds": inputs_embeds, "generate_call": generate_call}
        return super().prepare_inputs_for_generation(input_ids, *args, **kwargs)

    def _repeat_media(self, input_ids: Tensor | None, model_kwargs: ModelInputs, times: int) -> ModelInputs:
        encoded, masks = model_kwargs["mm_encoder_outputs"], masks_of(model_kwargs["mm_token_type_ids"])
        return {kind: repeat_rows(masks[kind], own, times) for kind, own in encoded.items() if own is not None}

    def chat(
        self,
        input_msgs: Sequence[MessageDict] | Sequence[Sequence[MessageDict]],
        processor: MegrezOProcessor | None = None,
        sampling: bool = False,
        max_new_tokens: int = 512,
        streamer: BaseStreamer | None = None,
        **kwargs: Any,
    ) -> str | list[str]:
        """The answer to a conversation, or a list of answers to a list of them.

        Args:
            processor: By default `self.processor`, or else the one in the model's repository.
            sampling: Sample, by default as the authors' demo does. Otherwise the answer is greedy.
            **kwargs: `max_slice_nums`, `use_image_id`, `sampling_rate` and `allow_urls` go to the processor, and all
                others, such as `pruning`, to `generate`.
        """
        processor = processor or self.own_processor()
        reading = {name: kwargs.pop(name) for name in processor.media_options if name in kwargs}
        limits, context = reading.get("limits") or DEFAULT_LIMITS, self.config.max_position_embeddings
        for images in map(image_sources, as_batch(input_msgs)[0]):
            require_fitting_images(processor, images, limits, context, max_slice_nums=reading.get("max_slice_nums"))
        batch = processor(input_msgs, padding_side="left", **reading)
        if (length := batch["input_ids"].shape[1]) >= context:
            raise InputError(
                f"The prompt has {length} tokens, and the model reads {context}. Shorten the conversation."
            )
        options: ModelInputs = {"eos_token_id": processor.stop_token_ids, "pad_token_id": processor.pad_id}
        options |= {"do_sample": sampling} | (SAMPLING if sampling else {}) | kwargs
        output = self.generate(batch, max_new_tokens=max_new_tokens, streamer=streamer, **options)
        answers = processor.batch_decode(getattr(output, "sequences", output)[:, length:], skip_special_tokens=True)
        return answers[0] if len(answers) == 1 and isinstance(input_msgs[0], Mapping) else answers
