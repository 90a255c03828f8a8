"""The stock processors that take video, made to load without torchvision. Each is saved under its stock name."""

import os
from typing import Any, ClassVar

import transformers
from transformers import ProcessorMixin
from transformers.utils import is_torchvision_available
from transformers.video_processing_utils import BaseVideoProcessor

from . import video_processing


class WithVideo(ProcessorMixin):
    """Goes before a stock processor among the bases. Where torchvision is missing, it loads `video_class`."""

    video_class: ClassVar[type[BaseVideoProcessor]]

    @classmethod
    def _resolve_subprocessors(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], processor_dict: dict[str, Any], **kwargs: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """A checkpoint without settings for video has them in those for images."""
        if not is_torchvision_available() and kwargs.get("video_processor") is None:
            try:
                settings, _ = cls.video_class.get_video_processor_dict(pretrained_model_name_or_path, **kwargs)
            except OSError:
                if "image_processor" not in processor_dict:
                    raise
                settings = processor_dict["image_processor"]
            loaded = cls.video_class.from_dict(settings, **kwargs | {"return_unused_kwargs": False})
            processor_dict = processor_dict | {"video_processor": loaded}
        return super()._resolve_subprocessors(pretrained_model_name_or_path, processor_dict, **kwargs)

    def check_argument_for_proper_class(self, argument_name: str, argument: object) -> type:
        """Without torchvision, transformers cannot look up the video processors' base class by its name."""
        if argument_name == "video_processor" and isinstance(argument, BaseVideoProcessor):
            return BaseVideoProcessor
        return super().check_argument_for_proper_class(argument_name, argument)


class InternVLProcessor(WithVideo, transformers.InternVLProcessor):
    video_class = video_processing.InternVLVideoProcessor


class LlavaOnevisionProcessor(WithVideo, transformers.LlavaOnevisionProcessor):
    video_class = video_processing.LlavaOnevisionVideoProcessor


class Qwen2VLProcessor(WithVideo, transformers.Qwen2VLProcessor):
    video_class = video_processing.Qwen2VLVideoProcessor


class Qwen2_5_VLProcessor(WithVideo, transformers.Qwen2_5_VLProcessor):
    video_class = video_processing.Qwen2VLVideoProcessor


class Qwen3VLProcessor(WithVideo, transformers.Qwen3VLProcessor):
    video_class = video_processing.Qwen3VLVideoProcessor
