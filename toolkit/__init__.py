"""Visual-token pruning as ordinary transformers classes. Importing this registers them with the Auto classes."""

from . import interrupts, models  # noqa: F401 - first: for Ctrl-C, and to check the versions of torch and transformers
from .answering.answerer import Answerer, Sources
from .answering.chat import Chat
from .auto_classes import register_auto_classes
from .conversions.assembly import assemble
from .conversions.loading import load, load_processor
from .conversions.publishing import push
from .conversions.repository import convert
from .generation.custom_loop import merged_decoding
from .generation.expansion import PromptArray, expand
from .generation.generator import PromptArrayGenerator
from .generation.image_operands import PrunedImage
from .generation.lexing import escape
from .generation.prompt_error import PromptError
from .models.chunked.configuration_chunked import ChunkedImageConfig
from .models.chunked.modeling_chunked import ChunkedImageModel
from .models.families import FAMILIES  # noqa: F401
from .models.idefics3.configuration_idefics3 import LeanIdefics3Config
from .models.idefics3.modeling_idefics3 import LeanIdefics3ForConditionalGeneration, LeanIdefics3Model
from .models.llama.decoder_layer import LeanLlamaDecoderLayer
from .models.llama.modeling_llama import LeanLlamaModel
from .models.llava.configuration_llava import LeanLlavaConfig
from .models.llava.modeling_llava import LeanLlavaForConditionalGeneration, LeanLlavaModel
from .models.llava_next.configuration_llava_next import LeanLlavaNextConfig
from .models.llava_next.modeling_llava_next import LeanLlavaNextForConditionalGeneration, LeanLlavaNextModel
from .models.llava_onevision.configuration_llava_onevision import LeanLlavaOnevisionConfig
from .models.llava_onevision.modeling_llava_onevision import (
    LeanLlavaOnevisionForConditionalGeneration,
    LeanLlavaOnevisionModel,
)
from .models.megrezo.configuration_megrezo import MegrezOAudioConfig, MegrezOConfig
from .models.megrezo.megrezo_backbone import MegrezOModel
from .models.megrezo.modeling_megrezo import MegrezO
from .models.pruning.auto_recipe import Auto
from .models.pruning.dart import DART
from .models.pruning.divprune import DivPrune
from .models.pruning.downscale import Downscale
from .models.pruning.fastv import FastV
from .models.pruning.pyramiddrop import PyramidDrop
from .models.pruning.random_choice import RandomChoice
from .models.pruning.report import RowReport, StageReport
from .models.pruning.settings import NoPruning, PruningSettings
from .models.pruning.sparsevlm import SparseVLM
from .models.pruning.tower_settings import TowerSettings
from .models.pruning.visionzip import VisionZip
from .models.qwen2_5_vl.configuration_qwen2_5_vl import LeanQwen2_5_VLConfig
from .models.qwen2_5_vl.modeling_qwen2_5_vl import LeanQwen2_5_VLForConditionalGeneration, LeanQwen2_5_VLModel
from .models.qwen3_vl.configuration_qwen3_vl import LeanQwen3VLConfig
from .models.qwen3_vl.modeling_qwen3_vl import LeanQwen3VLForConditionalGeneration, LeanQwen3VLModel
from .models.smallvlm.configuration_smallvlm import SmallVLMConfig
from .models.smallvlm.modeling_smallvlm import SmallVLMForConditionalGeneration, SmallVLMModel
from .models.smolvlm.configuration_smolvlm import LeanSmolVLMConfig
from .models.smolvlm.modeling_smolvlm import LeanSmolVLMForConditionalGeneration, LeanSmolVLMModel
from .processors.audio_reading import read_audio
from .processors.conversations import ConvContent, Conversation
from .processors.image_chunks import ImageEncodingConfig, ImageInputMapper
from .processors.image_processing_megrezo import MegrezOImageProcessor
from .processors.image_reading import read_image
from .processors.input_limits import Limits
from .processors.megrezo_batches import AudioBatchFeature, ImageBatchFeature
from .processors.processing_chunked import ChunkedImageProcessor
from .processors.processing_megrezo import MegrezOProcessor, load_audio, load_image
from .processors.processing_smallvlm import SmallVLMProcessor
from .processors.smallvlm_collator import SmallVLMCollator
from .processors.video_reading import read_video
from .pruning_files import read_pruning
from .retrieval.page_index import PageIndex

__all__ = [
    "DART",
    "Answerer",
    "AudioBatchFeature",
    "Auto",
    "Chat",
    "ChunkedImageConfig",
    "ChunkedImageModel",
    "ChunkedImageProcessor",
    "ConvContent",
    "Conversation",
    "DivPrune",
    "Downscale",
    "FastV",
    "ImageBatchFeature",
    "ImageEncodingConfig",
    "ImageInputMapper",
    "LeanIdefics3Config",
    "LeanIdefics3ForConditionalGeneration",
    "LeanIdefics3Model",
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
    "LeanQwen2_5_VLConfig",
    "LeanQwen2_5_VLForConditionalGeneration",
    "LeanQwen2_5_VLModel",
    "LeanQwen3VLConfig",
    "LeanQwen3VLForConditionalGeneration",
    "LeanQwen3VLModel",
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
    "PromptArray",
    "PromptArrayGenerator",
    "PromptError",
    "PrunedImage",
    "PruningSettings",
    "PyramidDrop",
    "RandomChoice",
    "RowReport",
    "SmallVLMCollator",
    "SmallVLMConfig",
    "SmallVLMForConditionalGeneration",
    "SmallVLMModel",
    "SmallVLMProcessor",
    "Sources",
    "SparseVLM",
    "StageReport",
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
]

register_auto_classes()
