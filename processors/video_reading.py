"""Reading evenly spaced frames of a video, upright and in RGB, with the times that a processor needs."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from .call_arguments import positive
from .input_limits import DEFAULT_LIMITS, Limits, how_to_raise
from .media_sources import Unreadable, open_source, source_name

FRAMES = 16
# Only containers that hold their own pictures: a playlist would have FFmpeg's libraries open other files or addresses.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif"
INDEXED = ("mov", "matroska")  # in these, a seek lands on the very key frame, and all frames have their times
IMAGES_OF_PIXELS = 16  # the chosen frames together may be as large as so many images of the largest size
SLACK_SECONDS = 1  # between the length that a file states and that of its frames


class Video(NamedTuple):
    frames: np.ndarray  # (frames, height, width, 3), uint8
    metadata: dict[str, Any]  # the fields of transformers' `VideoMetadata`


class Timeline(NamedTuple):
    """When the frames are shown, in the stream's ticks."""

    starts: list[int]  # ascending
    keys: list[int]  # of the frames from which decoding can start
    end: int  # of the last frame
    tick: Fraction  # in seconds

    @property
    def seconds(self) -> float:
        return float((self.end - self.starts[0]) * self.tick)

    def even_places(self, count: int) -> list[int]:
        """The frames that are on show at evenly spaced times from the first to the last; or all, if they are few."""
        if count >= len(self.starts):
            return [*range(len(self.starts))]
        first, last = self.starts[0], self.starts[-1]
        times = np.linspace(first, last, count) if count > 1 else [(first + last) / 2]
        return [bisect_right(self.starts, round(time)) - 1 for time in times]


def read_video(
    source: Any, frames: int = FRAMES, *, allow_urls: bool = False, limits: Limits = DEFAULT_LIMITS
) -> Video:
    """That many frames, evenly spaced in time; of a shorter video, all. The sound is not read.

    Args:
        source: A file's path, its bytes or a binary file object.
        allow_urls: Also take an http or https address, and fetch it.

    Raises:
        ValueError: If the source is cut off, not a video, or over a limit. It names the source.
    """
    count = positive("frames", frames, FRAMES)
    try:
        with open_source(source, "video", allow_urls) as file:
            return _read(file, count, limits)
    except Unreadable as error:
        raise ValueError(f"The video {source_name(source)} {error}") from error


def _read(file: BinaryIO, count: int, limits: Limits) -> Video:
    """One pass lists the frames without decoding them, since many files do not state how many they have."""
    try:
        import av
    except ImportError as error:
        raise Unreadable("needs PyAV, the [video] extra of leanvlm: pip install av") from error
    try:
        with _opened(av, file) as container:
            timeline = _timeline(container, limits)
        places = timeline.even_places(count)
        with _opened(av, file) as container:
            pictures = _pictures(_frames_at(container, timeline, places), len(places))
    except (av.FFmpegError, OSError) as error:
        raise Unreadable(f"is cut off or damaged: {error.strerror}. Save or copy it again.") from error
    rate = len(timeline.starts) / timeline.seconds
    # Processors take index / fps for a frame's time. That must also hold where the frame rate varies.
    indices = [round((timeline.starts[place] - timeline.starts[0]) * timeline.tick * rate) for place in places]
    times = {"total_num_frames": len(timeline.starts), "fps": rate, "duration": timeline.seconds}
    sizes = {"height": pictures.shape[1], "width": pictures.shape[2]}
    return Video(pictures, {**times, **sizes, "frames_indices": indices, "video_backend": "pyav"})


def _opened(av: Any, file: BinaryIO) -> Any:
    file.seek(0)
    try:
        return av.open(file, "r", options={"format_whitelist": CONTAINERS}, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError) as error:
        raise Unreadable("is not a video, or is cut off or damaged. Give a whole MP4, MOV, WebM or MKV.") from error


def _stream(container: Any) -> Any:
    stream = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        raise Unreadable("has no pictures in a known codec. Save it as MP4.")
    return stream


def _timeline(container: Any, limits: Limits) -> Timeline:
    stream = _stream(container)
    _require_few_pixels(stream.width * stream.height, 1)
    stated = float(stream.duration * stream.time_base) if stream.duration else (container.duration or 0) / 1e6
    _require_short(stated, limits)
    starts, keys, end = [], [], 0
    for packet in container.demux(stream):
        start = packet.dts if packet.pts is None else packet.pts
        if packet.size and packet.is_keyframe and start is not None:
            keys.append(start)
        if packet.size and not packet.is_discard:  # a trimmed file keeps frames that are not shown
            starts.append(end if start is None else start)
            end = max(end, starts[-1] + (packet.duration or 1))
            _require_short(float((end - starts[0]) * stream.time_base), limits)
    if not starts:
        raise Unreadable("has no frames. Save or copy it again.")
    timeline = Timeline(sorted(starts), sorted(keys), end, stream.time_base)
    is_own_length = stream.duration or len(container.streams) == 1  # or else it may be that of a longer sound
    if is_own_length and float(end * stream.time_base) < stated - SLACK_SECONDS:
        raise Unreadable(f"is cut off: it has {timeline.seconds:.1f} of {stated:.1f} seconds. Save or copy it again.")
    return timeline


def _require_short(seconds: float, limits: Limits) -> None:
    if seconds > limits.video_seconds:
        raise Unreadable(f"is longer than {limits.video_seconds:g} seconds. Cut it, or {how_to_raise('video_seconds')}")


def _require_few_pixels(pixels: int, frames: int) -> None:
    most = Image.MAX_IMAGE_PIXELS
    if most and (pixels > most or pixels * frames > IMAGES_OF_PIXELS * most):
        raise Unreadable(
            f"has {pixels} pixels in a frame. The limit is {most}, and {IMAGES_OF_PIXELS * most} for all that are "
            "taken. Scale it down, take fewer frames, or raise the limit with --max-image-pixels "
            "(in Python, PIL.Image.MAX_IMAGE_PIXELS)."
        )


def _frames_at(container: Any, timeline: Timeline, places: list[int]) -> Iterator[Any]:
    """Where the container allows it, decoding jumps to the key frame before each of these."""
    stream, frame, reached = _stream(container), None, -1
    stream.thread_type = "AUTO"
    decoded, can_seek = container.decode(stream), container.format.name.startswith(INDEXED)
    for place in places:
        key = timeline.keys[max(0, bisect_right(timeline.keys, timeline.starts[place]) - 1)] if timeline.keys else 0
        if can_seek and frame is not None and frame.pts < key:
            container.seek(key, stream=stream)
            decoded = container.decode(stream)
        while reached < place and (following := next(decoded, None)) is not None:
            frame, reached = following, bisect_left(timeline.starts, following.pts) if can_seek else reached + 1
        if (
            frame is None
            or (timeline.starts[place] - timeline.starts[min(reached, place)]) * timeline.tick > SLACK_SECONDS
        ):
            raise Unreadable(f"is cut off or damaged: frame {reached + 2} cannot be decoded. Save or copy it again.")
        yield frame


def _pictures(frames: Iterator[Any], count: int) -> np.ndarray:
    """All get the first one's size, and are turned as a player turns them."""
    pictures = None
    for place, frame in enumerate(frames):
        if pictures is None:
            _require_few_pixels(frame.width * frame.height, count)
            pictures, turns = np.empty((count, frame.height, frame.width, 3), np.uint8), round(frame.rotation / 90)
        pictures[place] = frame.to_ndarray(format="rgb24", height=pictures.shape[1], width=pictures.shape[2])
    return np.ascontiguousarray(np.rot90(np.asarray(pictures), turns, (1, 2)))
