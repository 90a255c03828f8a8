"""Loading a checkpoint's processor with the packages that are installed."""

from functools import cache
from typing import Any

import transformers
from transformers import AutoProcessor, BatchFeature, ProcessorMixin
from transformers.utils import is_torchvision_available

from ..utils.checks import InputError

VIDEO_EXTRA = "pip install av torchvision num2words"
FOR_IMAGES = {  # a family's stock `model_type` -> the processor that writes its image prompts
    "internvl": "InternVLProcessor",
    "llava_onevision": "LlavaOnevisionProcessor",
    "qwen2_vl": "Qwen2VLProcessor",
    "qwen2_5_vl": "Qwen2_5_VLProcessor",
    "qwen3_vl": "Qwen3VLProcessor",
    "qwen3_vl_moe": "Qwen3VLProcessor",
    "qwen3_5": "Qwen3VLProcessor",
    "qwen3_5_moe": "Qwen3VLProcessor",
    "smolvlm": "Idefics3Processor",  # SmolVLM2's own requires video support, and writes the same prompts
}


class WithoutVideo(ProcessorMixin):
    """Listed before a stock processor among the bases, it lets that load and run without a video processor."""

    @classmethod
    def get_attributes(cls) -> list[str]:
        return [name for name in super().get_attributes() if name != "video_processor"]

    def __call__(self, *args: Any, **kwargs: Any) -> BatchFeature:
        if kwargs.pop("videos", None):
            raise InputError(f"Video needs torchvision, and for SmolVLM2 also num2words. Run: {VIDEO_EXTRA}")
        return super().__call__(*args, **kwargs)


@cache
def images_only(family: str) -> type[ProcessorMixin]:
    stock = getattr(transformers, FOR_IMAGES[family])
    return type(stock.__name__, (WithoutVideo, stock), {"__module__": __name__})


def packages_for_video(model_type: str) -> tuple[str, ...]:
    """What the stock processor of a stock or converted checkpoint needs beside transformers."""
    family = model_type.removeprefix("lean_")
    return ("torchvision",) * (family in FOR_IMAGES) + ("num2words",) * (family == "smolvlm")


def processor_class(model_type: str) -> type[ProcessorMixin | AutoProcessor]:
    """The class that loads this family's processor. It takes no video only if ours cannot build on transformers'."""
    family = model_type.removeprefix("lean_")
    if family not in FOR_IMAGES or (is_torchvision_available() and family != "smolvlm"):
        return AutoProcessor
    try:
        from ..processors import processing_smolvlm, stock_processors
    except ImportError:  # some of transformers' modules for video import torchvision, and later ones all may
        return images_only(family)
    if family == "smolvlm":
        return processing_smolvlm.SmolVLMProcessor
    return getattr(stock_processors, FOR_IMAGES[family])
