"""The entry point by which vLLM finds our models. vLLM runs it in every process, so it imports nothing of leanvlm."""

import warnings
from importlib import import_module
from typing import Any

from packaging.version import Version
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

OLDEST, NEWEST = (0, 32), (0, 36)  # of the versions of vLLM whose classes the plugin is written for
FAMILIES = {  # the stock `model_type` -> the middle of its classes' names, and our module for it
    "idefics3": ("Idefics3", "idefics3"),
    "smolvlm": ("SmolVLM", "idefics3"),
    "llava": ("Llava", "llava"),
    "qwen2_5_vl": ("Qwen2_5_VL", "qwen_vl"),
    "qwen3_vl": ("Qwen3VL", "qwen_vl"),
    "qwen3_5": ("Qwen3_5", "qwen_vl"),
    "llava_next": ("LlavaNext", None),
    "llava_onevision": ("LlavaOnevision", None),
    "qwen2_vl": ("Qwen2VL", None),
    "qwen3_vl_moe": ("Qwen3VLMoe", None),
    "qwen3_5_moe": ("Qwen3_5Moe", None),
    "internvl": ("InternVL", None),
}


def register() -> None:
    from vllm import ModelRegistry, __version__

    for family, (name, module) in FAMILIES.items():
        architecture, model_type = f"Lean{name}ForConditionalGeneration", f"lean_{family}"
        own = f"{module}:{architecture}" if module and _fits(__version__) else "unsupported:Unsupported"
        ModelRegistry.register_model(architecture, f"leanvlm.integrations.vllm.{own}")
        if model_type not in CONFIG_MAPPING:
            AutoConfig.register(model_type, type(f"Lean{name}Config", (LateConfig,), {"model_type": model_type}))
    if _fits(__version__):  # vLLM finds the dtype of Qwen3.5's recurrent state by the architecture's name
        from vllm.model_executor.models.config import MODELS_CONFIG_MAP as BY_NAME

        BY_NAME["LeanQwen3_5ForConditionalGeneration"] = BY_NAME["Qwen3_5ForConditionalGeneration"]


class LateConfig(PreTrainedConfig):
    """Stands for one of our configs until a checkpoint needs it. Importing leanvlm then registers the real one."""

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        import_module("leanvlm")
        return CONFIG_MAPPING[cls.model_type].from_dict(config_dict, **kwargs)


def require_fit(version: str) -> None:
    written_for = "leanvlm's plugin is written for vLLM {}.{} to {}.{}, and this is {}.".format(
        *OLDEST, *NEWEST, version
    )
    if not _fits(version):
        raise ImportError(f"{written_for} Upgrade vLLM, or use leanvlm serve.")
    if Version(version).release[:2] > NEWEST:
        warnings.warn(f"{written_for} If the model fails, that may be why.", stacklevel=2)


def _fits(version: str) -> bool:
    """A build without a version calls itself "dev"."""
    return version[:1].isdigit() and Version(version).release[:2] >= OLDEST
