"""Visual-token pruning as ordinary transformers classes. Importing this registers them with the Auto classes."""

from leanvlm.utils import version_check  # noqa: F401 - before an unsupported version fails obscurely

# isort: split
from leanvlm.conversions.assembly import assemble
from leanvlm.conversions.loading import load, load_processor
from leanvlm.conversions.publishing import push
from leanvlm.conversions.repository import convert
from leanvlm.generation.custom_loop import merged_decoding
from leanvlm.generation.expansion import PromptArray, expand
from leanvlm.generation.generator import PromptArrayGenerator
from leanvlm.generation.image_operands import PrunedImage
from leanvlm.generation.lexing import PromptError, escape
from leanvlm.models.chunked.configuration_chunked import ChunkedImageConfig
from leanvlm.models.chunked.modeling_chunked import ChunkedImageModel
from leanvlm.models.common.short_prompt import ShortPrompt, shorten_prompt, shortened_length
from leanvlm.models.decoder.modeling_llama import LeanLlamaDecoderLayer, LeanLlamaModel
from leanvlm.models.families import FAMILIES  # noqa: F401
from leanvlm.models.idefics3.configuration_idefics3 import LeanIdefics3Config
from leanvlm.models.idefics3.modeling_idefics3 import LeanIdefics3ForConditionalGeneration, LeanIdefics3Model
from leanvlm.models.internvl.configuration_internvl import LeanInternVLConfig
from leanvlm.models.internvl.modeling_internvl import LeanInternVLForConditionalGeneration, LeanInternVLModel
from leanvlm.models.llava.configuration_llava import LeanLlavaConfig
from leanvlm.models.llava.modeling_llava import LeanLlavaForConditionalGeneration, LeanLlavaModel
from leanvlm.models.llava_next.configuration_llava_next import LeanLlavaNextConfig
from leanvlm.models.llava_next.modeling_llava_next import LeanLlavaNextForConditionalGeneration, LeanLlavaNextModel
from leanvlm.models.llava_onevision.configuration_llava_onevision import LeanLlavaOnevisionConfig
from leanvlm.models.llava_onevision.modeling_llava_onevision import (
    LeanLlavaOnevisionForConditionalGeneration,
    LeanLlavaOnevisionModel,
)
from leanvlm.models.megrezo.configuration_megrezo import MegrezOAudioConfig, MegrezOConfig
from leanvlm.models.megrezo.megrezo_backbone import MegrezOModel
from leanvlm.models.megrezo.modeling_megrezo import MegrezO
from leanvlm.models.pruning.auto_recipe import Auto
from leanvlm.models.pruning.dart import DART
from leanvlm.models.pruning.divprune import DivPrune
from leanvlm.models.pruning.downscale import Downscale
from leanvlm.models.pruning.fastv import FastV
from leanvlm.models.pruning.pixelprune import PixelPrune
from leanvlm.models.pruning.pyramiddrop import PyramidDrop
from leanvlm.models.pruning.random_choice import RandomChoice
from leanvlm.models.pruning.report import RowReport, StageReport
from leanvlm.models.pruning.settings import NoPruning, PruningSettings
from leanvlm.models.pruning.sparsevlm import SparseVLM
from leanvlm.models.pruning.visionzip import VisionZip
from leanvlm.models.qwen2_5_vl.configuration_qwen2_5_vl import LeanQwen2_5_VLConfig
from leanvlm.models.qwen2_5_vl.modeling_qwen2_5_vl import LeanQwen2_5_VLForConditionalGeneration, LeanQwen2_5_VLModel
from leanvlm.models.qwen2_vl.configuration_qwen2_vl import LeanQwen2VLConfig
from leanvlm.models.qwen2_vl.modeling_qwen2_vl import LeanQwen2VLForConditionalGeneration, LeanQwen2VLModel
from leanvlm.models.qwen3_5.configuration_qwen3_5 import LeanQwen3_5Config
from leanvlm.models.qwen3_5.modeling_qwen3_5 import LeanQwen3_5ForConditionalGeneration, LeanQwen3_5Model
from leanvlm.models.qwen3_5_moe.configuration_qwen3_5_moe import LeanQwen3_5MoeConfig
from leanvlm.models.qwen3_5_moe.modeling_qwen3_5_moe import LeanQwen3_5MoeForConditionalGeneration, LeanQwen3_5MoeModel
from leanvlm.models.qwen3_vl.configuration_qwen3_vl import LeanQwen3VLConfig
from leanvlm.models.qwen3_vl.modeling_qwen3_vl import LeanQwen3VLForConditionalGeneration, LeanQwen3VLModel
from leanvlm.models.qwen3_vl_moe.configuration_qwen3_vl_moe import LeanQwen3VLMoeConfig
from leanvlm.models.qwen3_vl_moe.modeling_qwen3_vl_moe import (
    LeanQwen3VLMoeForConditionalGeneration,
    LeanQwen3VLMoeModel,
)
from leanvlm.models.smallvlm.configuration_smallvlm import SmallVLMConfig
from leanvlm.models.smallvlm.modeling_smallvlm import SmallVLMForConditionalGeneration, SmallVLMModel
from leanvlm.models.smolvlm.configuration_smolvlm import LeanSmolVLMConfig
from leanvlm.models.smolvlm.modeling_smolvlm import LeanSmolVLMForConditionalGeneration, LeanSmolVLMModel
from leanvlm.models.vision.tower_settings import TowerSettings
from leanvlm.processors.conversations import ConvContent, Conversation
from leanvlm.processors.image_chunks import ImageEncodingConfig, ImageInputMapper
from leanvlm.processors.image_processing_megrezo import MegrezOImageProcessor
from leanvlm.processors.media.audio_reading import read_audio
from leanvlm.processors.media.image_reading import read_image
from leanvlm.processors.media.input_limits import Limits
from leanvlm.processors.media.video_reading import read_video
from leanvlm.processors.megrezo_batches import AudioBatchFeature, ImageBatchFeature
from leanvlm.processors.processing_chunked import ChunkedImageProcessor
from leanvlm.processors.processing_megrezo import MegrezOProcessor, load_audio, load_image
from leanvlm.processors.processing_smallvlm import SmallVLMProcessor
from leanvlm.processors.smallvlm_collator import SmallVLMCollator
from leanvlm.utils.checks import InputError

from .engine.chat import Answerer, Chat
from .engine.completions import Completion
from .engine.engine import Engine
from .engine.logprobs import TokenLogprob
from .engine.messages import Sources
from .engine.options import RequestOptions
from .engine.replies import Reply
from .engine.tool_replies import ToolCall
from .integrations.auto_classes import register_auto_classes
from .retrieval.page_index import PageIndex
from .runtime.settings_file import read_pruning

__all__ = [
    "DART",
    "Answerer",
    "AudioBatchFeature",
    "Auto",
    "Chat",
    "ChunkedImageConfig",
    "ChunkedImageModel",
    "ChunkedImageProcessor",
    "Completion",
    "ConvContent",
    "Conversation",
    "DivPrune",
    "Downscale",
    "Engine",
    "FastV",
    "ImageBatchFeature",
    "ImageEncodingConfig",
    "ImageInputMapper",
    "InputError",
    "LeanIdefics3Config",
    "LeanIdefics3ForConditionalGeneration",
    "LeanIdefics3Model",
    "LeanInternVLConfig",
    "LeanInternVLForConditionalGeneration",
    "LeanInternVLModel",
    "LeanLlamaDecoderLayer",
    "LeanLlamaModel",
    "LeanLlavaConfig",
    "LeanLlavaForConditionalGeneration",
    "LeanLlavaModel",
    "LeanLlavaNextConfig",
    "LeanLlavaNextForConditionalGeneration",
    "LeanLlavaNextModel",
    "LeanLlavaOnevisionConfig",
    "LeanLlavaOnevisionForConditionalGeneration",
    "LeanLlavaOnevisionModel",
    "LeanQwen2VLConfig",
    "LeanQwen2VLForConditionalGeneration",
    "LeanQwen2VLModel",
    "LeanQwen2_5_VLConfig",
    "LeanQwen2_5_VLForConditionalGeneration",
    "LeanQwen2_5_VLModel",
    "LeanQwen3VLConfig",
    "LeanQwen3VLForConditionalGeneration",
    "LeanQwen3VLModel",
    "LeanQwen3VLMoeConfig",
    "LeanQwen3VLMoeForConditionalGeneration",
    "LeanQwen3VLMoeModel",
    "LeanQwen3_5Config",
    "LeanQwen3_5ForConditionalGeneration",
    "LeanQwen3_5Model",
    "LeanQwen3_5MoeConfig",
    "LeanQwen3_5MoeForConditionalGeneration",
    "LeanQwen3_5MoeModel",
    "LeanSmolVLMConfig",
    "LeanSmolVLMForConditionalGeneration",
    "LeanSmolVLMModel",
    "Limits",
    "MegrezO",
    "MegrezOAudioConfig",
    "MegrezOConfig",
    "MegrezOImageProcessor",
    "MegrezOModel",
    "MegrezOProcessor",
    "NoPruning",
    "PageIndex",
    "PixelPrune",
    "PromptArray",
    "PromptArrayGenerator",
    "PromptError",
    "PrunedImage",
    "PruningSettings",
    "PyramidDrop",
    "RandomChoice",
    "Reply",
    "RequestOptions",
    "RowReport",
    "ShortPrompt",
    "SmallVLMCollator",
    "SmallVLMConfig",
    "SmallVLMForConditionalGeneration",
    "SmallVLMModel",
    "SmallVLMProcessor",
    "Sources",
    "SparseVLM",
    "StageReport",
    "TokenLogprob",
    "ToolCall",
    "TowerSettings",
    "VisionZip",
    "assemble",
    "convert",
    "escape",
    "expand",
    "load",
    "load_audio",
    "load_image",
    "load_processor",
    "merged_decoding",
    "push",
    "read_audio",
    "read_image",
    "read_pruning",
    "read_video",
    "shorten_prompt",
    "shortened_length",
]  # fmt: skip

register_auto_classes()
