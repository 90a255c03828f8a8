"""Joining a vision encoder and a language model into a SmallVLM repository, with a new projector."""

import os
from pathlib import Path
from typing import Unpack

import torch
from transformers import AutoTokenizer, LlamaForCausalLM, PreTrainedModel, Siglip2ImageProcessorPil, Siglip2VisionModel
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME

from leanvlm.storage.staging import staged_folder

from ..models.pruning.methods import Pruning
from ..models.smallvlm.configuration_smallvlm import TOWER_TYPE, SmallVLMConfig
from ..models.smallvlm.modeling_smallvlm import SmallVLMForConditionalGeneration, SmallVLMProjector
from ..processors.processing_smallvlm import SmallVLMProcessor
from ..utils.checks import InputError
from .hub_source import HubOptions, Source, explained, from_pretrained, with_options
from .loading import load_exactly, read_config, require_unquantized, valid_config
from .model_card import assembled_card, write_card
from .shards import with_new_rows
from .sources import checked_target, copy_licences, optional_files, set_ending

TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"

# ChatML. An answer's text and its closing token are in generation blocks, from which `assistant_masks` is made.
CHAT_TEMPLATE = """\
{%- for message in messages -%}
    {{- '<|im_start|>' + message['role'] + '\\n' -}}
    {%- set content = message['content'] -%}
    {%- set parts = [{'type': 'text', 'text': content}] if content is string else content or [] -%}
    {%- for part in parts + [{'type': 'text', 'text': '<|im_end|>'}] -%}
        {%- if part['type'] in ('image', 'image_url') -%}
            {{- '<|image_pad|>' -}}
        {%- elif part['type'] != 'text' -%}
            {{- raise_exception('SmallVLM reads images and text, not ' ~ part['type'] ~ '.') -}}
        {%- elif message['role'] == 'assistant' -%}
            {%- generation -%}{{- part['text'] -}}{%- endgeneration -%}
        {%- else -%}
            {{- part['text'] -}}
        {%- endif -%}
    {%- endfor -%}
    {{- '\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '<|im_start|>assistant\\n' -}}
{%- endif -%}
"""


def assemble(
    vision: Source,
    text: Source,
    out: str | os.PathLike[str],
    pruning: Pruning | None = None,
    *,
    force: bool = False,
    vision_revision: str | None = None,
    **hub_options: Unpack[HubOptions],
) -> Path:
    """Write a SmallVLM repository to the folder `out`, whole or not at all. Its projector needs training.

    Args:
        vision: The Hub id or folder of a SigLIP2 NaFlex model, or of its vision encoder alone.
        text: The Hub id or folder of a Llama and its tokenizer.
        out: The new folder.
        pruning: The settings to store. By default `auto`.
        force: Replace `out` and all that it holds.
        vision_revision: The vision encoder's revision, in place of `revision`.
        **hub_options: As in `from_pretrained`, for both sources.
    """
    vision = with_options(with_options(vision, **hub_options), revision=vision_revision)
    text = with_options(text, **hub_options)
    target = checked_target(out, force, vision, text)
    config = assembled_config(vision, text)
    config.pruning = config.pruning_settings(pruning)
    processor, new_ids = _processor(vision, text, config)
    tokenizer = processor.tokenizer
    encoder = load_exactly(Siglip2VisionModel, vision, config=config.vision_config, may_hold_more=True)[0]
    language_model = load_exactly(LlamaForCausalLM, text)[0]
    for table in {language_model.model.embed_tokens.weight, language_model.lm_head.weight}:  # one, if they are tied
        table.data = with_new_rows(table.data, new_ids)
    config.image_token_id = processor.image_token_id
    config.text_config.vocab_size = len(language_model.lm_head.weight)
    model = _joined(config, encoder, language_model)
    model.generation_config = language_model.generation_config
    set_ending(model.generation_config, [tokenizer.convert_tokens_to_ids(TURN_END)], tokenizer.pad_token_id)
    with staged_folder(target, force) as folder:
        model.save_pretrained(folder)
        config.dtype = language_model.dtype  # the dtype to load in. Each tensor is stored in the one that it came in
        config.save_pretrained(folder)
        processor.save_pretrained(folder)
        copy_licences(vision, folder, prefix="vision-")
        copy_licences(text, folder, prefix="text-")
        write_card(folder, assembled_card(target.name, vision, text, config))
    return target


def assembled_config(vision: Source, text: Source) -> SmallVLMConfig:
    """From the two configs, before the image token is added. No weights are read."""
    encoder, language_model = read_config(vision), read_config(text)
    if encoder.get("model_type") not in ("siglip2", TOWER_TYPE):
        raise InputError(
            f"{vision} is a {encoder.get('model_type')!r} model. The tower must be SigLIP2 NaFlex (model_type "
            "'siglip2'), such as google/siglip2-base-patch16-naflex. SigLIP2 at a fixed resolution does not fit."
        )
    if language_model.get("model_type") != "llama":
        raise InputError(
            f"{text} is a {language_model.get('model_type')!r} model. The language model must be a Llama (model_type "
            "'llama'), such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    require_unquantized(vision, encoder)
    require_unquantized(text, language_model)
    fields = encoder if encoder["model_type"] == TOWER_TYPE else encoder.get("vision_config") or {}
    with valid_config():
        return SmallVLMConfig(vision_config=fields, text_config=language_model)


def _processor(vision: Source, text: Source, config: SmallVLMConfig) -> tuple[SmallVLMProcessor, list[int]]:
    """The processor, and the ids of the tokens that it adds to the language model's vocabulary."""
    message = f"The tokenizer of {text} does not load. Save one beside the weights."
    with explained(message, InputError, OSError, ValueError):
        tokenizer = from_pretrained(AutoTokenizer, text, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what transformers makes of a folder without one
        raise InputError(f"{text} has no tokenizer. Save one beside the weights.")
    known = set(tokenizer.get_vocab().values())
    tokenizer.add_special_tokens({"extra_special_tokens": [TURN_START, TURN_END]}, replace_extra_special_tokens=False)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or TURN_END
    starts_with_bos = tokenizer.bos_token is not None and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    tokenizer.chat_template = "{{- bos_token -}}\n" * starts_with_bos + CHAT_TEMPLATE
    processor = SmallVLMProcessor(tokenizer, _image_processor(vision, config), tokenizer.chat_template)
    return processor, sorted(set(tokenizer.get_vocab().values()) - known)


def _image_processor(vision: Source, config: SmallVLMConfig) -> Siglip2ImageProcessorPil:
    patch_size, patches = config.vision_config.patch_size, config.vision_config.num_patches
    if not optional_files(vision, [IMAGE_PROCESSOR_NAME, PROCESSOR_NAME]):
        return Siglip2ImageProcessorPil(patch_size=patch_size, max_num_patches=patches)
    processor = from_pretrained(Siglip2ImageProcessorPil, vision)
    if processor.patch_size != patch_size:
        raise InputError(
            f"The image processor of {vision} cuts patches of {processor.patch_size} pixels, and its tower takes "
            f"{patch_size}. Correct the processor's patch_size."
        )
    return processor


def _joined(
    config: SmallVLMConfig, encoder: PreTrainedModel, language_model: PreTrainedModel
) -> SmallVLMForConditionalGeneration:
    """Takes the two models' tensors without copying them. It can only be saved: its buffers are missing."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        projector = SmallVLMProjector(config)
    parts = {
        "model.vision_tower.": encoder,
        "model.multi_modal_projector.": projector,
        "model.language_model.": language_model.model,
        "lm_head.": language_model.lm_head,
    }
    tensors = {name: value for at, part in parts.items() for name, value in part.state_dict(prefix=at).items()}
    with torch.device("meta"):
        model = SmallVLMForConditionalGeneration(config)
    model.load_state_dict(tensors, assign=True)
    model.tie_weights()
    return model
