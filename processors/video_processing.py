"""The stock video processors on torch alone. Each has the stock name, under which it is saved."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD, PILImageResampling, SizeDict
from transformers.models.llava_onevision.video_processing_llava_onevision import (
    LlavaOnevisionVideoProcessor as StockOnevision,
)
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor as StockQwen3VL
from transformers.models.smolvlm.video_processing_smolvlm import SmolVLMVideoProcessor as StockSmolVLM
from transformers.processing_utils import VideosKwargs
from transformers.utils import is_torch_greater_or_equal
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import VideoMetadata, convert_to_rgb, load_video

from ..utils.checks import InputError

NEEDS_TORCHVISION = "A video processor {} only with torchvision. Change that setting, or run: pip install torchvision"
MODES = {
    PILImageResampling.NEAREST: "nearest-exact",
    PILImageResampling.BILINEAR: "bilinear",
    PILImageResampling.BICUBIC: "bicubic",
    PILImageResampling.LANCZOS: "lanczos",
}


class TorchVideoBackend(BaseVideoProcessor):
    """The steps for which transformers calls torchvision. Goes after a stock video processor among the bases."""

    def resize(self, image: Tensor, size: SizeDict, resample: int | None = None, **kwargs: object) -> Tensor:  # type: ignore[override]
        if not (size.height and size.width):
            raise InputError(NEEDS_TORCHVISION.format(f"takes a size of {dict(size)}"))
        if image.shape[-2:] == (size.height, size.width):
            return image
        mode, frames = _mode(resample, image.device), image.flatten(0, -4)
        if frames.dtype == torch.uint8 and frames.device.type != "cpu":  # only the CPU resamples bytes
            frames = frames.float()
        frames = interpolate(frames, (size.height, size.width), mode=mode, antialias=mode != "nearest-exact")
        if frames.dtype != image.dtype:
            frames = frames.round().clamp(0, 255).to(image.dtype)
        return frames.unflatten(0, image.shape[:-3]).contiguous()

    def normalize(self, image: Tensor, mean: Sequence[float], std: Sequence[float], **kwargs: object) -> Tensor:  # type: ignore[override]
        shift, scale = (torch.as_tensor(values).to(image).view(-1, 1, 1) for values in (mean, std))
        return (image - shift).div_(scale)

    def center_crop(self, *args: object, **kwargs: object) -> NoReturn:
        raise InputError(NEEDS_TORCHVISION.format("follows do_center_crop"))

    def convert_to_rgb(self, video: Tensor) -> Tensor:  # type: ignore[override]
        in_colour = video.expand(-1, 3, -1, -1) if video.shape[1] == 1 else video
        return torch.as_tensor(convert_to_rgb(in_colour, "channels_first"))

    def fetch_videos(self, source: Any, sample_indices_fn: Callable | None = None) -> object:
        if isinstance(source, list):
            loaded: list[Any] = [self.fetch_videos(one, sample_indices_fn) for one in source]
            return [*zip(*loaded, strict=True)]
        return load_video(source, backend="pyav", sample_indices_fn=sample_indices_fn)


def _mode(resample: int | None, device: torch.device) -> str:
    """As in the stock processors, bicubic stands in where torch has no Lanczos filter."""
    method = PILImageResampling.BILINEAR if resample is None else PILImageResampling(resample)
    if method not in MODES:
        raise InputError(f"Video cannot be resampled by {method.name}. Use {', '.join(one.name for one in MODES)}.")
    has_lanczos = device.type == "cpu" and is_torch_greater_or_equal("2.12", accept_dev=True)
    return "bicubic" if method == PILImageResampling.LANCZOS and not has_lanczos else MODES[method]


class LlavaOnevisionVideoProcessor(StockOnevision, TorchVideoBackend):
    pass


class SmolVLMVideoProcessor(StockSmolVLM, TorchVideoBackend):  # type: ignore[misc]
    pass


class Qwen3VLVideoProcessor(StockQwen3VL, TorchVideoBackend):  # type: ignore[misc]
    pass


class Qwen2VLVideoProcessor(Qwen3VLVideoProcessor):
    """The stock module cannot be imported. It cuts patches as Qwen3-VL's does, but `size` bounds each frame."""

    size = {"shortest_edge": 128 * 28**2, "longest_edge": 768 * 28**2}
    image_mean, image_std = OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
    patch_size = 14
    do_sample_frames = False
    fps = None  # type: ignore[assignment]
    max_video_tokens = 128_000

    def __init__(self, min_pixels: int | None = None, max_pixels: int | None = None, **kwargs: object) -> None:
        """Older checkpoints give the bounds beside `size`, or within it under these names."""
        given = kwargs.pop("size", None)
        size = {**self.size, **(given if isinstance(given, dict) else {})}
        least = min_pixels or size.get("min_pixels") or size["shortest_edge"]
        most = max_pixels or size.get("max_pixels") or size["longest_edge"]
        super().__init__(size={"shortest_edge": least, "longest_edge": most}, **kwargs)  # type: ignore[arg-type]

    def resize(  # type: ignore[override]
        self,
        videos: Tensor,
        size: SizeDict,
        resample: int | None,
        factor: int,
        temporal_factor: int,
        cap_pixels_per_frame: bool | None = None,
        max_video_tokens: int | None = None,
    ) -> Tensor:
        least, most = size.shortest_edge, size.longest_edge
        if not (least and most):
            raise InputError(f"size needs shortest_edge and longest_edge, a frame's least and most pixels; got {size}.")
        if cap_pixels_per_frame:
            in_all = int(0.9 * (max_video_tokens or self.max_video_tokens) * factor**2)
            most = max(min(most, in_all * temporal_factor // videos.shape[1]), int(1.05 * least))
        height, width = smart_resize(videos.shape[-2], videos.shape[-1], factor, least, most)
        return TorchVideoBackend.resize(self, videos, SizeDict(height=height, width=width), resample)

    def sample_frames(
        self, metadata: VideoMetadata, num_frames: int | None = None, fps: float | None = None, **kwargs: int
    ) -> np.ndarray:
        """A whole number of temporal patches."""
        step, total = kwargs["temporal_patch_size"], metadata.total_num_frames
        count = _frame_count(metadata, num_frames, fps)
        if fps is not None:
            count = min(max(count, kwargs["min_frames"]), kwargs["max_frames"], total) // step * step
        elif num_frames is not None:
            count = round(count / step) * step
        return _evenly(total, count)


class InternVLVideoKwargs(VideosKwargs, total=False):
    initial_shift: bool | float | int


class InternVLVideoProcessor(LlavaOnevisionVideoProcessor):
    """The stock module cannot be imported. It differs from LLaVA-OneVision's only in the frames that it takes."""

    initial_shift = True
    valid_kwargs = InternVLVideoKwargs  # type: ignore[assignment]

    def sample_frames(
        self, metadata: VideoMetadata, num_frames: int | None = None, fps: float | None = None, **kwargs: float
    ) -> np.ndarray:
        """By default, the middle frame of each of the equal parts."""
        total, shift = metadata.total_num_frames, kwargs["initial_shift"]
        count = int(_frame_count(metadata, num_frames, None if num_frames else fps))
        return _evenly(total, count, total / max(count, 1) / 2 if shift is True else shift)


def _frame_count(metadata: VideoMetadata, num_frames: int | None, fps: float | None) -> float:
    if fps is None:
        return metadata.total_num_frames if num_frames is None else num_frames
    if num_frames is not None or metadata.fps is None:
        raise InputError("To sample by fps, give the video's own rate in video_metadata, and leave out num_frames.")
    return metadata.total_num_frames / metadata.fps * fps


def _evenly(total: int, count: float, first: float = 0) -> np.ndarray:
    if not 0 < count <= total:
        raise InputError(f"{int(count)} frames cannot be taken from a video of {total}. Change num_frames or fps.")
    return torch.arange(first, total, total / count).int().numpy()
