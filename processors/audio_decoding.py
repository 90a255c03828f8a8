"""From an audio file to its samples. PCM and float WAV are read here, and all else by PyAV."""

import os
import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .input_limits import DEFAULT_LIMITS, Limits, how_to_raise
from .media_sources import Unreadable

PCM, FLOAT, EXTENSIBLE = 1, 3, 0xFFFE
UNKNOWN_SIZE = 0x7FFF0000  # programs that write to a pipe put this size or a larger one in the header
# Only containers that hold their own sound: a playlist would have FFmpeg's libraries open other files or addresses.
CONTAINERS = "wav,w64,aiff,caf,au,mp3,aac,mov,flac,ogg,matroska,amr,asf"
SLACK_SECONDS = 0.25  # codecs trim and pad the ends
HEAD_BYTES, LONGEST_OGG_PAGE = 256, 65307


class Sound(NamedTuple):
    samples: np.ndarray  # (samples,), float32: the mean of the channels
    rate: int


def decode(file: BinaryIO, seconds: float | None, limits: Limits = DEFAULT_LIMITS) -> Sound:
    """With `seconds`, decoding may stop anywhere after that time."""
    size = file.seek(0, os.SEEK_END)
    if not size:
        raise Unreadable("is empty. Record or copy it again.")
    file.seek(0)
    head = file.read(12)
    sound = _plain_wav(file, size, seconds, limits) if head[:4] + head[8:] == b"RIFFWAVE" else None
    if sound is None:
        _require_whole(file, size)
        file.seek(0)
        sound = _by_pyav(file, seconds, limits)
    return sound


def require_short(seconds: float, limits: Limits) -> None:
    if seconds > limits.audio_seconds:
        raise Unreadable(f"is longer than {limits.audio_seconds:g} seconds. Cut it, or {how_to_raise('audio_seconds')}")


def _cut_off(detail: str) -> Unreadable:
    return Unreadable(f"is cut off or damaged: {detail}. Save or copy it again.")


def _plain_wav(file: BinaryIO, size: int, seconds: float | None, limits: Limits) -> Sound | None:
    """None for a compressed one. Python's `wave` is not used: before 3.12, it refuses most 24-bit files."""
    layout = b""
    while len(header := file.read(8)) == 8 and header[:4] != b"data":
        length, start = int.from_bytes(header[4:], "little"), file.tell()
        layout = file.read(min(length, 40)) if header[:4] == b"fmt " else layout
        file.seek(start + length + length % 2)
    if len(header) < 8 or len(layout) < 16:
        raise _cut_off("its header is incomplete")
    kind, channels, rate, _, frame_size, _ = struct.unpack_from("<HHIIHH", layout)
    kind = int.from_bytes(layout[24:26], "little") if kind == EXTENSIBLE else kind
    length, left = int.from_bytes(header[4:], "little"), size - file.tell()
    if left < length < UNKNOWN_SIZE:
        raise _cut_off(f"it has {left} of {length} bytes of sound")
    width = frame_size // channels if channels and frame_size % channels == 0 else 0
    if (kind, width) not in ((PCM, 1), (PCM, 2), (PCM, 3), (PCM, 4), (FLOAT, 4), (FLOAT, 8)):
        return None
    frames = min(length or left, left) // frame_size
    require_short(frames / rate if rate else 0, limits)
    data = file.read(frame_size * (frames if seconds is None else min(frames, int(seconds * rate) + 1)))
    if width == 3:  # as the upper bytes of 32 bits
        data, width = np.pad(np.frombuffer(data, np.uint8).reshape(-1, 3), ((0, 0), (1, 0))).tobytes(), 4
    values = np.frombuffer(data, f"<{'f' if kind == FLOAT else 'u' if width == 1 else 'i'}{width}")
    return Sound(as_floats(values).reshape(-1, channels).mean(1), rate)


def as_floats(values: np.ndarray) -> np.ndarray:
    """Whole numbers are scaled so that their type's range becomes -1 to 1."""
    if values.dtype.kind == "f":
        return values.astype(np.float32)
    return values.astype(np.float32) / 2 ** (8 * values.itemsize - 1) - (values.dtype.kind == "u")


def _require_whole(file: BinaryIO, size: int) -> None:
    """For Ogg and MP3, whose decoders take whatever is left of a file for all of it."""
    file.seek(0)
    head, start = file.read(HEAD_BYTES), 0
    if head.startswith(b"OggS"):
        file.seek(max(0, size - LONGEST_OGG_PAGE))
        page = file.read().rpartition(b"OggS\0")[2]  # after 21 more bytes: the number of segments, then their sizes
        if len(page) < 22 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]]):
            raise _cut_off("its last page is incomplete")
    if head.startswith(b"ID3"):
        start = file.seek(10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(head[6:10])))
        head = file.read(HEAD_BYTES)
    tag = max(head.find(b"Xing", 0, 44), head.find(b"Info", 0, 44))
    if head.startswith(b"\xff") and tag > 0 and len(head) >= tag + 16:
        flags, _, length = struct.unpack_from(">III", head, tag + 4)
        if flags & 3 == 3 and size < 0.98 * length:  # encoders differ on whether `length` counts the tags
            raise _cut_off(f"it has {size - start} of {length} bytes")


def _by_pyav(file: BinaryIO, seconds: float | None, limits: Limits) -> Sound:
    try:
        import av
    except ImportError as error:
        raise Unreadable(
            "is not a PCM or float WAV. Other formats need PyAV, the [audio] extra of leanvlm: pip install av"
        ) from error
    try:
        container = av.open(file, "r", options={"format_whitelist": CONTAINERS}, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError) as error:
        raise Unreadable("is not audio, or is cut off or damaged. Give a whole WAV, MP3, M4A, FLAC or Ogg.") from error
    with container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise Unreadable("has no sound track in a known codec. Save it as WAV.")
        require_short((container.duration or 0) / av.time_base, limits)
        try:
            return _decoded_stream(av, container, seconds, limits)
        except (av.FFmpegError, OSError, ValueError) as error:
            raise _cut_off(getattr(error, "strerror", None) or str(error)) from error


def _decoded_stream(av: Any, container: Any, seconds: float | None, limits: Limits) -> Sound:
    stream, planar = container.streams.audio[0], av.AudioResampler("fltp")  # it changes neither rate nor channels
    parts, count, rate = [np.zeros(0, np.float32)], 0, stream.rate
    for frame in container.decode(stream):
        parts += [part.to_ndarray().mean(0) for part in planar.resample(frame)]
        count, rate = count + frame.samples, frame.rate
        require_short(count / rate, limits)  # a file need not state its length
        if seconds is not None and count > seconds * rate:
            return Sound(np.concatenate(parts), rate)
    is_stated = container.format.name not in ("mp3", "aac", "amr", "wav", "ogg")  # for those it may be a guess
    if is_stated and rate and stream.duration and count / rate < stream.duration * stream.time_base - SLACK_SECONDS:
        raise _cut_off(f"it has {count / rate:.1f} of {float(stream.duration * stream.time_base):.1f} seconds")
    return Sound(np.concatenate(parts), rate)
