"""What `generate` must know for a pruned model: this call's settings, where the prompt ends, and the report."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache, CompileConfig, GenerationConfig, GenerationMixin, PreTrainedConfig, StaticCache
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput, GenerationMode
from transformers.masking_utils import create_masks_for_generate

from ...utils.checks import InputError
from ..batching import rounded_up
from ..decoder.pruned_cache import cached_tokens, is_pruned
from ..decoder.pruning_decoder import ids_or_embeds
from ..decoder.static_cache import adopt_static, static_layers
from ..graphs import UNCOMPILED, Graphs
from ..pruning.methods import Pruning
from ..pruning.report import RowReport
from ..pruning.settings import ResolvedPruning
from ..vision.image_output import repeat_rows
from .compiling import compile_obstacle, graphs_of
from .modeling_pruned import PIXELS, LeanCausalLMOutput, ModelInputs, PrunedBackbone, has_pixels, within_prompt

DYNAMIC_OPTIONS = (  # the caller has chosen a cache, or the steps differ in their number of tokens
    *("cache_implementation", "assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens"),
    *("custom_generate", "prefill_chunk_size"),
)
MASK_MULTIPLE = 4096  # a static cache's 2-D mask is small, so most requests can share one width


@dataclass
class LeanGenerateOutput(GenerateDecoderOnlyOutput):
    pruning: tuple[RowReport, ...] | None = None


@dataclass
class LeanGenerateBeamOutput(GenerateBeamDecoderOnlyOutput):
    pruning: tuple[RowReport, ...] | None = None


@dataclass
class GenerateCall:
    """Travels with the keywords of one `generate`, so that calls on other threads cannot touch it."""

    pruning: ResolvedPruning
    rows: int
    prompt_length: int
    is_stock: bool  # nothing is or was pruned
    has_images: bool
    wants_report: bool
    starts_cache: bool  # if so, the cache's record tells the padding, and a step needs no mask
    report: tuple[RowReport, ...] | None = None


class PrunedGenerationMixin(GenerationMixin):
    """Adds `pruning=` and `output_pruning=` to `generate`. The decoding loops are transformers' own."""

    model: PrunedBackbone

    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *args: object,
        pruning: Pruning | None = None,
        output_pruning: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Generate as usual.

        Args:
            pruning: Settings for this call only, in place of the config's.
            output_pruning: Return an output object whose `pruning` holds a `RowReport` for each input row.
        """
        pruning = self.config.resolve_pruning(pruning)
        given = kwargs.get("attention_mask"), kwargs.get("inputs_embeds"), inputs, kwargs.get("input_ids")
        rows, length = next((tensor.shape[:2] for tensor in given if tensor is not None), (1, 1))
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        is_stock = not (pruning.settings.prunes or is_pruned(cache) or static_layers(cache))
        has_images = bool(kwargs.get("mm_encoder_outputs")) or any(map(has_pixels, map(kwargs.get, PIXELS.values())))
        if pruning.settings.prunes:
            generation_config, graphs = self._compiling(generation_config, kwargs, has_cache=cache is not None)
            pruning = replace(pruning, graphs=graphs)
        call = GenerateCall(pruning, rows, length, is_stock, has_images, output_pruning, cache is None)
        if kwargs.get("cache_implementation") == "paged":
            raise InputError("Continuous batching drops the images, so it cannot be pruned. Use the default cache.")
        if output_pruning and generation_config is not None:  # transformers wants options in one place or the other
            generation_config = copy(generation_config)
            generation_config.return_dict_in_generate = True
            kwargs.pop("return_dict_in_generate", None)
        elif output_pruning:
            kwargs["return_dict_in_generate"] = True
        outputs = super().generate(inputs, generation_config, *args, generate_call=call, **kwargs)
        if not output_pruning:
            return outputs
        kind = LeanGenerateBeamOutput if isinstance(outputs, GenerateBeamDecoderOnlyOutput) else LeanGenerateOutput
        return kind(**outputs, pruning=call.report)

    def _compiling(
        self, given: GenerationConfig | None, options: ModelInputs, has_cache: bool
    ) -> tuple[GenerationConfig | None, Graphs]:
        """A `compile_config` asks for a compiled prefill, and for compiled steps on a static cache, on any device."""

        def option(name: str) -> Any:
            chosen = options.get(name), getattr(given, name, None), getattr(self.generation_config, name, None)
            return next((one for one in chosen if one is not None), None)

        config: CompileConfig | None = option("compile_config")
        if config is None or option("disable_compile") or compile_obstacle(self):
            return given, UNCOMPILED
        changes = {"compile_config": copy(config)}
        changes["compile_config"]._compile_all_devices = True
        if not (has_cache or option("use_cache") is False or any(map(option, DYNAMIC_OPTIONS))):
            changes["cache_implementation"] = "static"
        if given is None:
            options.update(changes)
        else:  # transformers wants options in one place or the other
            vars(given := copy(given)).update(changes)
            options.pop("compile_config", None)
        return given, graphs_of(self, config)

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        *args: object,
        inputs_embeds: Tensor | None = None,
        generate_call: GenerateCall | None = None,
        **kwargs: Any,
    ) -> ModelInputs:
        inputs = super().prepare_inputs_for_generation(input_ids, *args, inputs_embeds=inputs_embeds, **kwargs)
        if generate_call is not None:
            inputs["pruning"] = generate_call.pruning
            inputs["output_pruning"] = generate_call.wants_report and generate_call.report is None
            is_prefill = bool(kwargs.get("is_first_iteration")) or not kwargs.get("use_cache", True)
            _mark_prompt(inputs, generate_call, is_prefill)
            if not is_prefill:
                _fix_mask_width(inputs)
                if generate_call.starts_cache and not generate_call.is_stock and is_pruned(inputs.get("cache")):
                    inputs.pop("attention_mask", None)
        return inputs

    def create_masks_for_generate(
        self, config: PreTrainedConfig, attention_mask: Tensor | None, cache: Cache, **kwargs: Any
    ) -> object:
        """transformers would make one 4-D mask for all layers of a static cache. Each of our stages makes its own."""
        if static_layers(cache):
            return attention_mask
        return create_masks_for_generate(config=config, attention_mask=attention_mask, cache=cache, **kwargs)

    def _prepare_static_cache(
        self, cache_implementation: str, max_cache_len: int, model_kwargs: ModelInputs, **kwargs: object
    ) -> Cache:
        """The stock rule takes the longest earlier call's length, which would give every layer that much room."""
        call = model_kwargs.get("generate_call")
        if call is not None and not call.is_stock and "offloaded" not in cache_implementation:
            return StaticCache(self.config, max_cache_len)
        kwargs |= {"max_cache_len": max_cache_len, "model_kwargs": model_kwargs}
        return super()._prepare_static_cache(cache_implementation, **kwargs)

    def _prepare_cache_for_generation(
        self,
        generation_config: GenerationConfig,
        model_kwargs: ModelInputs,
        generation_mode: GenerationMode,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        """A static cache gets our layers before prefill, for which transformers would make a 4-D mask."""
        call, length = model_kwargs.get("generate_call"), max_cache_length
        if call is not None and not call.is_stock:
            if generation_config.max_new_tokens:  # the ids may leave out what is cached
                length = call.prompt_length + generation_config.max_new_tokens - 1
            length += generation_config.prompt_lookup_num_tokens or 0  # the last draft can go beyond the end
        super()._prepare_cache_for_generation(generation_config, model_kwargs, generation_mode, batch_size, length)
        if call is None or call.is_stock or not isinstance(cache := model_kwargs.get("cache"), StaticCache):
            return
        reason = self._static_obstacle(cache, length, generation_config)
        kinds = {kind for kind, own in (model_kwargs.get("mm_encoder_outputs") or {}).items() if own is not None}
        if reason is None:
            adopt_static(cache)
        elif kinds - {"audio"} or (kinds and call.pruning.audio) or static_layers(cache):
            raise InputError(reason)  # else there is nothing to prune, and the stock layers will do

    def _static_obstacle(self, cache: Cache, length: int, generation_config: GenerationConfig) -> str | None:
        if generation_config.prefill_chunk_size:
            return "While pruning, a static cache is sized by the whole prompt. Leave out prefill_chunk_size."
        return self.model.get_decoder().static_obstacle(cache, length)

    def _update_model_kwargs_for_generation(
        self, outputs: LeanCausalLMOutput, model_kwargs: ModelInputs, *args: object, **kwargs: object
    ) -> ModelInputs:
        if (report := outputs.get("pruning")) and (call := model_kwargs.get("generate_call")):
            call.report = report[:: len(report) // call.rows]  # beams and samples repeat their row
        return super()._update_model_kwargs_for_generation(outputs, model_kwargs, *args, **kwargs)

    def _maybe_prepare_encoder_kwargs_for_generation(
        self, inputs_tensor: Tensor, model_kwargs: ModelInputs, *args: object, **kwargs: object
    ) -> ModelInputs:
        """transformers would encode the images without knowing the settings or the prompt."""
        call = model_kwargs.get("generate_call")
        if call is None or not self.model.kinds:
            return super()._maybe_prepare_encoder_kwargs_for_generation(inputs_tensor, model_kwargs, *args, **kwargs)
        rest = dict(model_kwargs)
        media = self.model.take_media(rest, *self._unread(inputs_tensor, model_kwargs), call.pruning)
        return rest | {"mm_encoder_outputs": media}

    def _unread(self, input_ids: Tensor | None, model_kwargs: ModelInputs) -> tuple[Tensor, dict[str, Tensor]]:
        """The ids or embeddings of the prompt that the cache does not hold yet, and the placeholders among them."""
        embeddings = model_kwargs.get("inputs_embeds")
        ids = input_ids if embeddings is None else None
        unread = model_kwargs["generate_call"].prompt_length - cached_tokens(model_kwargs.get("cache"))
        masks = self.model.find_placeholders(ids, embeddings)
        prompt = None if (given := model_kwargs.get("prompt_mask")) is None else given[:, -unread:]
        masks = {kind: within_prompt(own[:, -unread:], prompt) for kind, own in masks.items()}
        return ids_or_embeds(ids, embeddings)[:, -unread:], masks

    def _prepare_position_ids_for_generation(self, inputs_tensor: Tensor, model_kwargs: ModelInputs) -> Tensor:
        return self.continued(super()._prepare_position_ids_for_generation(inputs_tensor, model_kwargs), model_kwargs)

    def continued(self, positions: Tensor, model_kwargs: ModelInputs) -> Tensor:
        """Let padding on the right repeat the last position, so that the answer continues from it."""
        call = model_kwargs.get("generate_call")
        return positions if call is None or call.is_stock else positions.cummax(-1).values

    def _expand_inputs_for_generation(
        self, expand_size: int = 1, is_encoder_decoder: bool = False, input_ids: Tensor | None = None, **kwargs: Any
    ) -> tuple[Tensor, ModelInputs]:
        """Repeat each row's images for its beams. The stock rule also counts the image tokens of earlier turns."""
        encoded = kwargs.get("mm_encoder_outputs") or {}
        if expand_size == 1 or all(outputs is None for outputs in encoded.values()):
            return super()._expand_inputs_for_generation(expand_size, is_encoder_decoder, input_ids, **kwargs)
        repeated = self._repeat_media(input_ids, kwargs, expand_size)
        del kwargs["mm_encoder_outputs"]
        expanded, kwargs = super()._expand_inputs_for_generation(expand_size, is_encoder_decoder, input_ids, **kwargs)
        return expanded, {**kwargs, "mm_encoder_outputs": repeated}

    def _repeat_media(self, input_ids: Tensor | None, model_kwargs: ModelInputs, times: int) -> ModelInputs:
        masks, media = self._unread(input_ids, model_kwargs)[1], model_kwargs["mm_encoder_outputs"]
        return {kind: repeat_rows(masks[kind], encoded, times, kind) for kind, encoded in media.items()}

    def _get_candidate_generator(
        self, generation_config: GenerationConfig, input_ids: Tensor, model_kwargs: ModelInputs, **kwargs: object
    ) -> object:
        """An assistant runs by its own settings."""
        theirs = {name: value for name, value in model_kwargs.items() if name != "generate_call"}
        return super()._get_candidate_generator(generation_config, input_ids, model_kwargs=theirs, **kwargs)


def _fix_mask_width(inputs: ModelInputs) -> None:
    """Give all steps on a pruned static cache a mask of one shape, with or without padding, so they share a graph."""
    layers = static_layers(inputs.get("cache"))
    if layers and layers[0].is_initialized:
        ids, mask = inputs["input_ids"], inputs.get("attention_mask")
        width = rounded_up(layers[0].max_cache_len, MASK_MULTIPLE)
        inputs["attention_mask"] = ids.new_ones((len(ids), width), dtype=torch.bool)
        if mask is not None:
            inputs["attention_mask"][:, : mask.shape[1]] = mask


def _mark_prompt(inputs: ModelInputs, call: GenerateCall, is_prefill: bool) -> None:
    """Tell `forward` which of this step's tokens are the prompt, and where each row of the prompt ends."""
    given = inputs.pop("prompt_mask", None)
    if call.is_stock:
        return
    tokens = inputs["inputs_embeds"] if inputs["input_ids"] is None else inputs["input_ids"]
    rows, width = tokens.shape[:2]
    past = cached_tokens(inputs.get("cache")) if is_prefill else call.prompt_length  # a step must not wait for it
    unread = max(0, call.prompt_length - past)
    if call.has_images and call.pruning.settings.prunes and width < unread:
        raise InputError("Pruning needs the images and the question in one pass. Leave out prefill_chunk_size.")
    prompt = tokens.new_ones((rows, unread), dtype=torch.bool) if given is None else given[:, given.shape[1] - unread :]
    inputs["prompt_mask"] = pad(prompt, (0, width - prompt.shape[1]))
    mask = inputs.get("attention_mask")
    if width == unread and isinstance(mask, Tensor) and mask.ndim == 2 and inputs.get("logits_to_keep") == 1:
        inputs["logits_to_keep"] = mask[:, past:].long().cumsum(1).argmax(1, keepdim=True)  # each row's last real token
