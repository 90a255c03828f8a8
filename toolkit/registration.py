"""What importing leanvlm registers: our classes with the Auto classes, and the names of earlier releases."""

import sys
from importlib import import_module

import transformers
from transformers import AutoConfig, AutoImageProcessor, AutoProcessor

from leanvlm.models.chunked.configuration_chunked import ChunkedImageConfig
from leanvlm.models.chunked.modeling_chunked import ChunkedImageModel
from leanvlm.models.common.configuration_pruned import PrunedConfigMixin
from leanvlm.models.families import FAMILIES
from leanvlm.models.megrezo.configuration_megrezo import MegrezOConfig
from leanvlm.models.smallvlm.configuration_smallvlm import SmallVLMConfig
from leanvlm.processors.image_processing_megrezo import MegrezOImageProcessor
from leanvlm.processors.processing_chunked import ChunkedImageProcessor
from leanvlm.processors.processing_megrezo import MegrezOProcessor
from leanvlm.processors.processing_smallvlm import SmallVLMProcessor

MODULES = {
    "answering.chat": "answering.answerer",
    "evaluation.examiner": "evaluation.evaluator",
    "evaluation.journal": "evaluation.work_folder",
    "evaluation.naming": "pruning_files",
    "evaluation.score_plot": "evaluation.scoreboard",
    "evaluation.token_views": "evaluation.drawing",
    "generation.prompt_error": "generation.lexing",
    "models.chunked.band_scoring": "models.chunked.bands",
    "models.common.flat_code": "processors.flat_code",
    "models.common.image_output": "models.vision.image_output",
    "models.common.tower_cues": "models.vision.attention_stats",
    "models.common.version_check": "processors.version_check",
    "models.llama.decoder_layer": "models.llama.pruning_layer",
    "models.llama.llama_relatives": "models.llama.modeling_llama",
    "processors.shipped_processor": "processors.flat_code",
    "retrieval.page_files": "processors.media.page_files",
    **{f"models.pruning.{name}": f"models.vision.{name}" for name in ("patch_groups", "retiling", "tower_settings")},
    **{
        f"processors.{name}": f"processors.media.{name}"
        for name in ("audio_reading", "image_reading", "input_limits", "media_sources", "video_reading")
    },
}
NAMES = {
    "evaluation.evaluator": {"Examiner": "Evaluator"},
    "evaluation.timing": {"Contender": "Candidate"},
    "models.llama.pruned_cache": {"Slots": "CacheMetadata"},
    "models.pruning.rows": {"Pool": "TokenGroup"},
    "models.vision.attention_stats": {"tower_cues": "compute_attention_stats"},
    "models.vision.patch_groups": {"find_leaders": "find_group_ids"},
    "processes": {"Team": "ProcessGroup", "joined_team": "process_group"},
}


def register_auto_classes() -> None:
    models: list[tuple[type[PrunedConfigMixin], type]] = [(ChunkedImageConfig, ChunkedImageModel)]
    models += [(family.config, model) for family in FAMILIES for model in (family.model, family.backbone)]
    for config, model in models:
        AutoConfig.register(config.model_type, config, exist_ok=True)
        for auto, name in config.auto_models.items():
            if name == model.__name__:
                getattr(transformers, auto).register(config, model, exist_ok=True)
    AutoProcessor.register(SmallVLMConfig, SmallVLMProcessor, exist_ok=True)
    AutoProcessor.register(MegrezOConfig, MegrezOProcessor, exist_ok=True)
    AutoProcessor.register(ChunkedImageConfig, ChunkedImageProcessor, exist_ok=True)
    AutoImageProcessor.register(MegrezOConfig, image_processor_classes={"pil": MegrezOImageProcessor}, exist_ok=True)


def register_earlier_names() -> None:
    for earlier, current in MODULES.items():
        module = sys.modules[f"{__package__}.{earlier}"] = import_module(f".{current}", __package__)
        package, _, name = earlier.rpartition(".")
        setattr(import_module(f".{package}", __package__), name, module)
    for current, names in NAMES.items():
        known = vars(import_module(f".{current}", __package__))
        known |= {earlier: known[name] for earlier, name in names.items()}
