"""Converting LLaVA-1.5 from its original layout, shard by shard (Liu et al., https://arxiv.org/abs/2310.03744).

That layout holds a Llama and the projector. It only names its vision encoder, and keeps the prompt format in its code.
"""

import re
from dataclasses import fields
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils import GENERATION_CONFIG_NAME, is_protobuf_available, is_sentencepiece_available

from ..models.llava.configuration_llava import LeanLlavaConfig
from ..models.llava.modeling_llava import LeanLlavaForConditionalGeneration
from ..utils.checks import InputError
from .hub_source import Source, explained, find_file, from_pretrained, reached_like
from .loading import is_original_llava, load_exactly, read_config, valid_config
from .shards import accounted, read_shapes, renamed_by, shard_names, with_new_rows, write_renamed
from .sources import read_json, set_ending

IMAGE_TOKEN, TOWER = "<image>", "model.vision_tower."
TABLES = ("model.language_model.embed_tokens.weight", "lm_head.weight")
RENAMED = {
    r"model\.mm_projector\.0\.": "model.multi_modal_projector.linear_1.",
    r"model\.mm_projector\.2\.": "model.multi_modal_projector.linear_2.",
    r"model\.vision_tower\.vision_tower\.(vision_model\.)?": TOWER,
    r"model\.(?=embed_tokens|layers|norm)": "model.language_model.",
    r"lm_head\.": "lm_head.",
}
UNUSED = re.compile(r"\.(inv_freq|position_ids)$")
# Each setting's default in the authors' code, and the values that are supported.
LLAVA_1_5: dict[str, tuple[object, list[object]]] = {
    "mm_projector_type": ("linear", ["mlp2x_gelu"]),
    "mm_patch_merge_type": ("flat", ["flat"]),
    "mm_use_im_start_end": (False, [False]),
    "mm_vision_select_feature": ("patch", ["patch", "cls_patch"]),
    "image_aspect_ratio": (None, ["pad", "square", None]),
    "model_type": (None, ["llava", "llava_llama"]),
}
SYSTEM = (  # the model was trained and scored on this wording
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
TEMPLATE = """
{%- if messages[0].role != 'system' %}{{ "SYSTEM " }}{% endif %}
{%- for message in messages %}
    {%- set parts = [{'type': 'text', 'text': message.content}] if message.content is string else message.content %}
    {{- '' if message.role == 'system' else message.role.upper() + ': ' }}
    {%- for part in parts %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}
    {{- eos_token if message.role == 'assistant' else ' ' }}
{%- endfor %}
{%- if add_generation_prompt %}ASSISTANT:{% endif %}"""


def original_config(source: Source, tower: Source | None = None) -> LeanLlavaConfig:
    """The pruned config, before the image token is added. No weights are read."""
    values = read_config(source)
    if not is_original_llava(values):
        raise InputError(f"A tower can be given only for LLaVA-1.5 in its original layout, which {source} is not.")
    for name, (default, supported) in LLAVA_1_5.items():
        if values.get(name, default) not in supported:
            raise InputError(
                f"{source} has {name}={values.get(name, default)!r}. Of the original layouts only LLaVA-1.5's is read, "
                f"where it is {' or '.join(map(repr, supported))}. Use the checkpoint's transformers version."
            )
    known = {field.name for field in fields(LlamaConfig)} - {"architectures"} | {"rope_theta", "rope_scaling"}
    keeps_cls = values.get("mm_vision_select_feature") == "cls_patch"
    with valid_config():
        return LeanLlavaConfig(
            text_config=LlamaConfig(**{name: value for name, value in values.items() if name in known}),
            vision_config=_encoder_config(tower_source(source, tower)),
            vision_feature_layer=values.get("mm_vision_select_layer", -2),
            vision_feature_select_strategy="full" if keeps_cls else "default",
            dtype=values.get("dtype") or values.get("torch_dtype"),
        )


def tower_source(source: Source, tower: Source | None) -> Source:
    return reached_like(source, tower or read_config(source)["mm_vision_tower"])


def _encoder_config(tower: Source) -> PreTrainedConfig:
    with explained(f"Cannot read the tower {tower}. Give its folder or Hub id as --vision.", OSError, OSError):
        read_config(tower)
    config = from_pretrained(AutoConfig, tower, trust_remote_code=False)
    config = getattr(config, "vision_config", config)
    if config.model_type != "clip_vision_model":
        raise InputError(
            f"The tower {tower} is a {config.model_type!r} model, and LLaVA-1.5's is CLIP. Check --vision."
        )
    config._name_or_path = ""
    return config


def write_original(source: Source, tower: Source | None, config: LeanLlavaConfig, folder: Path) -> str:
    """Write all files but the model card, and return its remark on the tensors. All checks precede the writing."""
    shards, tower = shard_names(source), tower_source(source, tower)
    processor = _processor(source, tower, config)
    with torch.device("meta"):
        expected = LeanLlavaForConditionalGeneration(config).state_dict()
    has_tower = any(name.startswith(TOWER) for shard in shards for name in read_shapes(source, shard))
    elsewhere = set() if has_tower else {name for name in expected if name.startswith(TOWER)}
    names, _ = accounted(source, shards, expected, partial(renamed_by, RENAMED), UNUSED.search, elsewhere)
    encoder = (
        None
        if has_tower
        else load_exactly(transformers.CLIPVisionModel, tower, may_hold_more=True, dtype=config.dtype)[0]
    )
    added = {TOWER + name: tensor.contiguous() for name, tensor in encoder.state_dict().items()} if encoder else {}
    new_ids = [processor.image_token_id] * (processor.image_token_id >= config.get_text_config().vocab_size)

    def completed(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        grown = {name: with_new_rows(tensors[name], new_ids) for name in TABLES if name in tensors}
        return tensors | grown | (added if TABLES[0] in tensors else {})

    write_renamed(source, shards, names, folder, completed)
    config.get_text_config().vocab_size = max(config.get_text_config().vocab_size, processor.image_token_id + 1)
    config.image_token_index = processor.image_token_id
    config.architectures = [LeanLlavaForConditionalGeneration.__name__]
    config.image_seq_length = (processor.image_processor.crop_size["height"] // processor.patch_size) ** 2
    config.save_pretrained(folder)
    generation = GenerationConfig.from_dict(read_json(source, GENERATION_CONFIG_NAME))
    set_ending(generation, [processor.tokenizer.eos_token_id], processor.tokenizer.pad_token_id)
    generation.to_json_file(folder / GENERATION_CONFIG_NAME, use_diff=True)
    processor.save_pretrained(folder)
    origin = "" if has_tower or Path(tower).is_dir() else f" The tower's come from {tower}, whose licence applies too."
    return f"Its tensors are renamed{', and the two tables gain a row for the image token' * bool(new_ids)}.{origin}"


def _processor(source: Source, tower: Source, config: LeanLlavaConfig) -> transformers.LlavaProcessor:
    assert isinstance(config.vision_config, PreTrainedConfig)
    tokenizer, edge = _tokenizer(source), config.vision_config.image_size
    stored = read_json(tower, "preprocessor_config.json")
    images = transformers.LlavaImageProcessorPil(
        size={"shortest_edge": edge},
        crop_size={"height": edge, "width": edge},
        do_pad=read_config(source).get("image_aspect_ratio") == "pad",
        **{name: stored[name] for name in ("image_mean", "image_std", "resample") if name in stored},
    )
    # The authors tokenize the text after an image by itself, which starts it with a space.
    alone, after = (tokenizer.tokenize(text) for text in ("\n", f"{IMAGE_TOKEN}\n"))
    template = TEMPLATE.replace("SYSTEM", SYSTEM).replace("IMAGE", IMAGE_TOKEN + " " * (after[1:] != alone) + "\\n")
    patch, strategy = config.vision_config.patch_size, config.vision_feature_select_strategy
    return transformers.LlavaProcessor(
        images, tokenizer, patch, strategy, template.strip(), num_additional_image_tokens=1
    )


def _tokenizer(source: Source) -> PreTrainedTokenizerBase:
    has_json = find_file(source, "tokenizer.json")
    if not has_json and not find_file(source, "tokenizer.model"):
        raise InputError(f"{source} has no tokenizer.model or tokenizer.json. Save the tokenizer beside the weights.")
    if not has_json and not (is_sentencepiece_available() and is_protobuf_available()):
        raise InputError(f"The tokenizer of {source} needs SentencePiece. Run: pip install sentencepiece protobuf")
    options = {"config": LlamaConfig(), "trust_remote_code": False, "padding_side": "left"}
    tokenizer = from_pretrained(AutoTokenizer, source, **options)
    pad_token = tokenizer.pad_token or tokenizer.unk_token
    tokenizer.add_special_tokens({"extra_special_tokens": [IMAGE_TOKEN], "pad_token": pad_token})
    return tokenizer
