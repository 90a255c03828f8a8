"""Reading evenly spaced frames of a video, as a player shows them, with the times that a processor needs."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from fractions import Fraction
from math import inf
from types import ModuleType
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image
from transformers.utils import is_av_available

from ...utils.checks import InputError, positive
from .image_files import RAISING_PIXELS
from .input_limits import DEFAULT_LIMITS, IMAGES_OF_PIXELS, Limits
from .media_sources import FileSource, Unreadable, open_source, require_short, source_name

if TYPE_CHECKING and is_av_available():  # the call tells transformers' remote-code loader that PyAV is optional
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer

FRAMES = 16
# Only containers that embed their video: a playlist would make FFmpeg open other files or URLs.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif"
INDEXED = ("mov", "matroska")  # in these, a seek lands exactly on a key frame, and every frame has a timestamp
ROUNDING_SECONDS = 0.0015  # many containers keep times in milliseconds
SLACK_SECONDS = 1  # between the length that a file states and that of its frames


class Video(NamedTuple):
    frames: np.ndarray  # (frames, height, width, 3), uint8
    metadata: dict[str, Any]  # the fields of transformers' `VideoMetadata`


class Timeline(NamedTuple):
    """The frames' presentation times, in units of the stream's time base."""

    starts: list[int]  # ascending
    keys: list[int]  # of the frames from which decoding can start
    end: int  # of the last frame
    tick: Fraction  # in seconds

    @property
    def seconds(self) -> float:
        return float((self.end - self.starts[0]) * self.tick)

    @property
    def rate(self) -> float:
        return len(self.starts) / self.seconds

    def index_at(self, place: int) -> float:
        """Processors take index / fps for a frame's time. Where the frame rate varies, that needs a fraction."""
        index = float((self.starts[place] - self.starts[0]) * self.tick) * self.rate
        return round(index) if abs(index - round(index)) <= ROUNDING_SECONDS * self.rate else index

    def even_places(self, count: int) -> list[int]:
        """The indices of `count` frames at evenly spaced times, or of all frames if there are fewer."""
        if count >= len(self.starts):
            return [*range(len(self.starts))]
        first, last = self.starts[0], self.starts[-1]
        times = np.linspace(first, last, count) if count > 1 else [(first + last) / 2]
        return [bisect_right(self.starts, round(time)) - 1 for time in times]


def read_video(
    source: FileSource, frames: int = FRAMES, *, allow_urls: bool = False, limits: Limits = DEFAULT_LIMITS
) -> Video:
    """Decode `frames` frames, evenly spaced in time, or all frames of a shorter video. Audio is ignored.

    Args:
        source: A file's path, its bytes or a binary file object.
        allow_urls: Also take an http or https address, and fetch it.

    Raises:
        InputError: If the source is cut off, not a video, or over a limit. It names the source.
    """
    count = positive("frames", frames, FRAMES)
    try:
        with open_source(source, "video", allow_urls) as file:
            return _read(file, count, limits)
    except Unreadable as error:
        raise InputError(f"The video {source_name(source)} {error}") from error


def _read(file: BinaryIO, count: int, limits: Limits) -> Video:
    """One pass lists the frames without decoding them, since many files do not state how many they have."""
    try:
        import av
    except ImportError as error:
        raise Unreadable("needs PyAV: pip install av") from error
    try:
        with _opened(av, file) as container:
            timeline = _timeline(container, limits)
        chosen = timeline.even_places(count)
        with _opened(av, file) as container:
            aspect = _stream(container).sample_aspect_ratio or Fraction(1)
            pictures = _pictures(_frames_at(container, timeline, chosen), len(chosen), aspect)
    except (av.FFmpegError, OSError) as error:
        raise Unreadable(f"is cut off or damaged: {error.strerror}. Save or copy it again.") from error
    indices = [*map(timeline.index_at, chosen)]
    times = {"total_num_frames": len(timeline.starts), "fps": timeline.rate, "duration": timeline.seconds}
    sizes = {"height": pictures.shape[1], "width": pictures.shape[2]}
    return Video(pictures, {**times, **sizes, "frames_indices": indices, "video_backend": "pyav"})


def _opened(av: ModuleType, file: BinaryIO) -> "InputContainer":
    file.seek(0)
    try:
        return av.open(file, "r", options={"format_whitelist": CONTAINERS}, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError) as error:
        raise Unreadable("is not a video, or is cut off or damaged. Give a whole MP4, MOV, WebM or MKV.") from error


def _stream(container: "InputContainer") -> "VideoStream":
    best = container.streams.best("video")
    stream = next((stream for stream in container.streams.video if best and stream.index == best.index), None)
    if stream is None or stream.codec_context is None:
        raise Unreadable("has no pictures in a known codec. Save it as MP4.")
    return stream


def _timeline(container: "InputContainer", limits: Limits) -> Timeline:
    stream = _stream(container)
    tick = stream.time_base or Fraction(1)
    _require_few_pixels(stream.width * stream.height, 1)
    stated = float(stream.duration * tick) if stream.duration else (container.duration or 0) / 1e6
    require_short(stated, limits, "video_seconds")
    starts, keys, end = [], [], 0
    for packet, start in _timed_packets(container, stream):
        if packet.is_keyframe:
            keys.append(start)
        if not packet.is_discard:  # a trimmed file keeps frames that are not shown
            starts.append(start)
            end = max(end, start + (packet.duration or 1))
            require_short(float((end - starts[0]) * tick), limits, "video_seconds")
    if keys and starts and starts[0] != keys[0]:  # a recording may begin between two key frames
        starts = [start for start in starts if start >= keys[0]]
    if not starts:
        raise Unreadable("has no frames. Save or copy it again.")
    timeline = Timeline(sorted(starts), sorted(keys), end, tick)
    is_own_length = stream.duration or len(container.streams) == 1  # or else it may be that of a longer sound
    if is_own_length and float(end * tick) < stated - SLACK_SECONDS:
        raise Unreadable(f"is cut off: it has {timeline.seconds:.1f} of {stated:.1f} seconds. Save or copy it again.")
    return timeline


def _timed_packets(container: "InputContainer", stream: "VideoStream") -> Iterator[tuple["Packet", int]]:
    """Each frame's packet and start time. Times keep rising where timestamps restart, as in concatenated files."""
    shift, end, clock = 0, 0, -inf
    is_in_order = container.format.name == "avi" and not stream.codec_context.has_b_frames  # its pts are only guesses
    for packet in (packet for packet in container.demux(stream) if packet.size):
        start = packet.dts if packet.pts is None or is_in_order else packet.pts
        if packet.dts is not None and not container.format.name.startswith(INDEXED):
            shift, clock = end - (start or 0) if packet.dts < clock else shift, packet.dts
        start = end if start is None else start + shift
        end = max(end, start + (packet.duration or 1))
        yield packet, start


def _require_few_pixels(pixels: int, frames: int) -> None:
    most = Image.MAX_IMAGE_PIXELS
    if most and (pixels > most or pixels * frames > IMAGES_OF_PIXELS * most):
        raise Unreadable(
            f"has {pixels} pixels in a frame. The limit is {most}, and {IMAGES_OF_PIXELS * most} for all that are "
            f"taken. Scale it down, take fewer frames, or {RAISING_PIXELS}"
        )


def _frames_at(container: "InputContainer", timeline: Timeline, indices: list[int]) -> Iterator["VideoFrame"]:
    """Decode the frames at `indices`, seeking to the key frame before each if the container allows it."""
    stream, frame, reached = _stream(container), None, -1
    stream.thread_type = "AUTO"
    decoded, can_seek = container.decode(stream), container.format.name.startswith(INDEXED)
    for index in indices:
        key = timeline.keys[max(0, bisect_right(timeline.keys, timeline.starts[index]) - 1)] if timeline.keys else 0
        if can_seek and frame is not None and (frame.pts or 0) < key:
            container.seek(key, stream=stream)
            decoded = container.decode(stream)
        while reached < index and (following := next(decoded, None)) is not None:
            frame, reached = following, bisect_left(timeline.starts, following.pts or 0) if can_seek else reached + 1
        missing = (timeline.starts[index] - timeline.starts[min(reached, index)]) * timeline.tick
        if frame is None or missing > SLACK_SECONDS:
            raise Unreadable(f"is cut off or damaged: frame {reached + 2} cannot be decoded. Save or copy it again.")
        yield frame


def _pictures(frames: Iterator["VideoFrame"], count: int, aspect: Fraction) -> np.ndarray:
    """Stack the frames at the first one's size. `aspect` is the pixel aspect ratio."""
    pictures = None
    for index, frame in enumerate(frames):
        if pictures is None:
            height, width = frame.height, max(1, round(frame.width * aspect))
            _require_few_pixels(height * width, count)
            matrix = frame.side_data.get("DISPLAYMATRIX")
        picture = frame.to_ndarray(format="rgb24", height=height, width=width)
        picture = picture if matrix is None else _displayed(picture, np.frombuffer(matrix, np.int32))
        pictures = np.empty((count, *picture.shape), np.uint8) if pictures is None else pictures
        pictures[index] = picture
    return np.asarray(pictures)


def _displayed(picture: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply the display matrix, to the nearest 90 degrees: a point (x, y) is shown at (a x + c y, b x + d y)."""
    a, b, _, c, d, *_ = matrix.tolist()
    if abs(b) > abs(a):
        picture, a, d = picture.swapaxes(0, 1), c, b
    return picture[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
