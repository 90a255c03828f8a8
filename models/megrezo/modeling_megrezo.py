"""Megrez-O: images, speech and text in, text out (Li et al., "Megrez-Omni Technical Report", arXiv 2502.15803)."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import Cache, GenerationConfig
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from ...processors.conversations import as_batch, image_sources
from ...processors.image_limits import require_fitting_images
from ...processors.input_limits import DEFAULT_LIMITS
from ...processors.processing_megrezo import MegrezOProcessor
from ..common.generation_pruned import GenerateCall, PrunedGenerationMixin, cached_tokens
from ..common.image_output import LeanImageOutput, repeat_rows
from ..common.modeling_pruned import LeanCausalLMOutput, PrunedHead
from ..common.own_processor import OwnProcessorMixin
from ..pruning.methods import Pruning
from ..pruning.settings import NoPruning
from .configuration_megrezo import MegrezOConfig
from .media_bounds import MODALITIES, TEXT
from .megrezo_backbone import MegrezOModel, MegrezOPreTrainedModel

SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 100, "repetition_penalty": 1.2}  # as in the authors' demo


class MegrezO(PrunedGenerationMixin, OwnProcessorMixin, MegrezOPreTrainedModel, PrunedHead):
    """Megrez-O, which prunes by `config.pruning`. It takes the outputs of `MegrezOProcessor`."""

    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "model.language_model.embed_tokens.weight"}
    processor_class = MegrezOProcessor
    closing_tokens = 1

    def __init__(self, config: MegrezOConfig) -> None:
        super().__init__(MegrezOConfig.from_stock(config))
        self.model = MegrezOModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.loss_type = "ForCausalLM"
        self.post_init()

    def get_image_features(self, *args: Any, **kwargs: Any) -> LeanImageOutput:
        return self.model.get_image_features(*args, **kwargs)

    def get_audio_features(self, *args: Any, **kwargs: Any) -> LeanImageOutput:
        return self.model.get_audio_features(*args, **kwargs)

    def compose_embeddings(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor, Tensor | None]:
        """The ids, the embeddings with all media in place, and the positions. Nothing is pruned."""
        inputs = self.model.encoded(self.on_device(batch), NoPruning())
        embeddings = self.get_input_embeddings()(inputs["input_ids"])
        if inputs.get("mm_encoder_outputs"):
            types = inputs["mm_token_type_ids"].to(embeddings.device)
            embeddings = self.model.joined(embeddings, types, inputs["mm_encoder_outputs"])
        return inputs["input_ids"], embeddings, inputs.get("position_ids")

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | Mapping[str, Any] | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        image_encoding: Mapping[str, Any] | None = None,
        audio_encoding: Mapping[str, Any] | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        *,
        data: Mapping[str, Any] | None = None,
        mm_encoder_outputs: dict[str, Any] | None = None,
        mm_token_type_ids: Tensor | None = None,
        pruning: Pruning | None = None,
        prompt_mask: Tensor | None = None,
        output_pruning: bool = False,
        **kwargs: Any,
    ) -> LeanCausalLMOutput:
        """Takes the processor's output as keywords, or whole: as `data` or as the first argument."""
        if isinstance(input_ids, Mapping):
            input_ids, data = None, input_ids
        inputs = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            "image_encoding": image_encoding,
            "audio_encoding": audio_encoding,
            "inputs_embeds": inputs_embeds,
            "labels": labels,
            "shift_labels": kwargs.pop("shift_labels", None),
            "prompt_mask": prompt_mask,
            "mm_encoder_outputs": mm_encoder_outputs,
            "mm_token_type_ids": mm_token_type_ids,
        }
        inputs |= {key: value for key, value in self.on_device(data or {}).items() if inputs.get(key, ...) is None}
        settings = self.config.pruning_settings(pruning)
        return self.pruned_forward(
            **self.model.encoded(inputs, settings),
            cache=cache,
            logits_to_keep=logits_to_keep,
            pruning=settings,
            output_pruning=output_pruning,
            **kwargs,
        )

    def find_media_tokens(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        if (types := inputs["mm_token_type_ids"]) is None:
            tokens = inputs["input_ids"] if inputs["inputs_embeds"] is None else inputs["inputs_embeds"]
            if tokens is None:
                raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
            types = torch.full(tokens.shape[:2], TEXT, device=tokens.device)
        return {modality.name: types == modality.token_type for modality in MODALITIES}

    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | Mapping[str, Any] | None = None,
        generation_config: GenerationConfig | None = None,
        *args: Any,
        data: Mapping[str, Any] | None = None,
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
            raise ValueError("Megrez-O needs its media and the question in one pass. Leave out prefill_chunk_size.")
        kwargs = self.model.encoded(kwargs, self.config.pruning_settings(kwargs.get("pruning")), cached)
        return super().generate(None, generation_config, *args, **kwargs)

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        *args: Any,
        inputs_embeds: Tensor | None = None,
        generate_call: GenerateCall | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Drafted tokens are text. transformers gives them no type."""
        if (types := kwargs.get("mm_token_type_ids")) is not None:
            kwargs["mm_token_type_ids"] = pad(types, (0, max(0, input_ids.shape[1] - types.shape[1])), value=TEXT)
        return super().prepare_inputs_for_generation(
            input_ids, *args, inputs_embeds=inputs_embeds, generate_call=generate_call, **kwargs
        )

    def _repeat_media(self, input_ids: Tensor | None, model_kwargs: dict[str, Any], times: int) -> dict[str, Any]:
        encoded, types = model_kwargs["mm_encoder_outputs"], model_kwargs["mm_token_type_ids"]
        return {
            name: repeat_rows(types == token_type, encoded[name], times)
            for name, token_type, *_ in MODALITIES
            if encoded.get(name) is not None
        }

    def chat(
        self,
        input_msgs: Any,
        processor: Any = None,
        sampling: bool = False,
        max_new_tokens: int = 512,
        streamer: Any = None,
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
            raise ValueError(
                f"The prompt has {length} tokens, and the model reads {context}. Shorten the conversation."
            )
        options = {"do_sample": sampling, "eos_token_id": processor.stop_token_ids, "pad_token_id": processor.pad_id}
        options |= (SAMPLING if sampling else {}) | kwargs
        output = self.generate(batch, max_new_tokens=max_new_tokens, streamer=streamer, **options)
        answers = processor.batch_decode(getattr(output, "sequences", output)[:, length:], skip_special_tokens=True)
        return answers[0] if len(answers) == 1 and isinstance(input_msgs[0], Mapping) else answers
