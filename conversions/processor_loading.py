"""Opening a checkpoint's processor, also where torchvision is missing: only the part for video needs it."""

from functools import cache
from importlib.util import find_spec
from typing import Any

import transformers

VIDEO_EXTRA = "pip install 'leanvlm[video]'"
FOR_IMAGES = {  # a family's stock `model_type` -> the processor that writes its image prompts
    "llava_onevision": "LlavaOnevisionProcessor",
    "qwen2_5_vl": "Qwen2_5_VLProcessor",
    "qwen3_vl": "Qwen3VLProcessor",
    "smolvlm": "Idefics3Processor",  # SmolVLM2's own cannot go without video, and writes the same
}


class WithoutVideo:
    """Goes before a stock processor, which then loads and runs without its video processor."""

    @classmethod
    def get_attributes(cls) -> list[str]:
        return [name for name in super().get_attributes() if name != "video_processor"]  # type: ignore[misc]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.pop("videos", None):
            raise ValueError(f"Video needs torchvision, and for SmolVLM2 also num2words. Run: {VIDEO_EXTRA}")
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


@cache
def images_only(family: str) -> Any:
    stock = getattr(transformers, FOR_IMAGES[family])
    return type(stock.__name__, (WithoutVideo, stock), {"__module__": __name__})


def processor_class(model_type: str) -> Any:
    """What loads the processor of a stock or converted checkpoint on this machine."""
    family = model_type.removeprefix("lean_")
    needs = ("torchvision", "num2words") if family == "smolvlm" else ("torchvision",)
    lacks_video = family in FOR_IMAGES and not all(map(find_spec, needs))
    return images_only(family) if lacks_video else transformers.AutoProcessor
