"""From an audio file to its samples, block by block. PCM and float WAV are read here, and all else by PyAV."""

import os
import struct
import warnings
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
from transformers.utils import is_av_available

from .input_limits import Limits
from .media_sources import Unreadable, require_short

if TYPE_CHECKING and is_av_available():  # the call tells transformers' remote-code loader that PyAV is optional
    from av.container import InputContainer

PCM, FLOAT, EXTENSIBLE = 1, 3, 0xFFFE
UNKNOWN_SIZE = 0x7FFF0000  # programs that write to a pipe put this size or a larger one in the header
# Only containers that embed their audio: a playlist would make FFmpeg open other files or URLs.
CONTAINERS = "wav,w64,aiff,caf,au,mp3,aac,ac3,eac3,mov,flac,ogg,matroska,amr,asf,avi,flv,mpeg,mpegts"
STATING_LENGTH = ("w64", "aiff", "au", "mov", "flac", "matroska")  # for others, FFmpeg may guess it from the size
SLACK_SECONDS = 0.25  # codecs trim and pad the ends
BLOCK_BYTES = 2**22


class Sound(NamedTuple):
    samples: np.ndarray  # (samples,), float32: the mean of the channels
    rate: int


def sound_blocks(file: BinaryIO, name: str, limits: Limits) -> Iterator[Sound]:
    """Decode block by block. The sampling rate may change midway, as in concatenated files."""
    size = file.seek(0, os.SEEK_END)
    if not size:
        raise Unreadable("is empty. Record or copy it again.")
    file.seek(0)
    yield from _plain_wav(file, name, size, limits) or _by_pyav(file, name, limits)


def _cut_off(detail: str) -> Unreadable:
    return Unreadable(f"is cut off or damaged: {detail}. Save or copy it again.")


def _plain_wav(file: BinaryIO, name: str, size: int, limits: Limits) -> Iterator[Sound] | None:
    """None for any other file. Python's `wave` is not used: it refuses floats, and before 3.12 most 24-bit files."""
    if (header := file.read(12))[:4] + header[8:] != b"RIFFWAVE":
        return None
    layout, stated_size = b"", int.from_bytes(header[4:8], "little")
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
    frames = (length if 0 < length < UNKNOWN_SIZE else left) // frame_size
    require_short(frames / rate if rate else 0, limits)
    if 0 < length < UNKNOWN_SIZE and min(size - stated_size, left - length) > SLACK_SECONDS * rate * frame_size:
        warnings.warn(
            f"The audio clip {name} goes on after the end that its header states, as joined WAV files do. "
            "The rest is left out, as by a player. Join them with an audio editor.",
            stacklevel=2,
        )
    step = BLOCK_BYTES // frame_size
    blocks = (file.read(frame_size * min(step, frames - start)) for start in range(0, frames, step))
    return (Sound(_pcm_values(block, kind, width).reshape(-1, channels).mean(1), rate) for block in blocks)


def _pcm_values(data: bytes, kind: int, width: int) -> np.ndarray:
    if width == 3:  # as the upper bytes of 32 bits
        data, width = np.pad(np.frombuffer(data, np.uint8).reshape(-1, 3), ((0, 0), (1, 0))).tobytes(), 4
    return as_floats(np.frombuffer(data, f"<{'f' if kind == FLOAT else 'u' if width == 1 else 'i'}{width}"))


def as_floats(values: np.ndarray) -> np.ndarray:
    """Whole numbers are scaled so that their type's range becomes -1 to 1."""
    if values.dtype.kind == "f":
        return values.astype(np.float32)
    return values.astype(np.float32) / 2 ** (8 * values.itemsize - 1) - (values.dtype.kind == "u")


def _by_pyav(file: BinaryIO, name: str, limits: Limits) -> Iterator[Sound]:
    try:
        import av
    except ImportError as error:
        raise Unreadable("is not a PCM or float WAV. Other formats need PyAV: pip install av") from error
    file.seek(0)
    try:
        container = av.open(file, "r", options={"format_whitelist": CONTAINERS}, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError) as error:
        raise Unreadable("is not audio, or is cut off or damaged. Give a whole WAV, MP3, M4A, FLAC or Ogg.") from error
    with container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise Unreadable("has no sound track in a known codec. Save it as WAV.")
        require_short((container.duration or 0) / av.time_base, limits)
        try:
            yield from _decoded_stream(av, container, name)
        except av.error.PatchWelcomeError as error:
            raise Unreadable(
                "has something that FFmpeg cannot decode, such as joined Ogg files of unlike rates or channels. "
                "Give the parts one by one, or save it as WAV."
            ) from error
        except (av.FFmpegError, OSError, ValueError) as error:
            raise _cut_off(getattr(error, "strerror", None) or str(error)) from error


def _decoded_stream(av: ModuleType, container: "InputContainer", name: str) -> Iterator[Sound]:
    """Skips packets that cannot be decoded, such as the tags between concatenated files."""
    stream, planar = container.streams.audio[0], cache(lambda *_: av.AudioResampler("fltp"))
    decoded = lost = end = 0.0  # seconds
    tick = stream.time_base or 0
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            frames, lost = [], lost + (packet.duration or 1) * tick
        for frame in frames:
            decoded += frame.samples / frame.rate
            end = max(end, decoded, (frame.time or 0) + frame.samples / frame.rate)  # a recording may have pauses
            for part in planar(frame.format.name, frame.layout.name, frame.rate).resample(frame):
                yield Sound(part.to_ndarray().mean(0), part.rate)
    stated = float((stream.duration or 0) * tick)
    stated_bytes, size = stated * (stream.bit_rate or 0) / 8, container.size
    lacks_bytes = container.format.name == "mp3" and size is not None and stated_bytes > 1.02 * size
    if (lacks_bytes or container.format.name.startswith(STATING_LENGTH)) and end < stated - SLACK_SECONDS:
        raise _cut_off(f"it has {end:.1f} of {stated:.1f} seconds")
    if lost and not decoded:
        raise _cut_off("none of it can be decoded")
    if lost > SLACK_SECONDS:
        warnings.warn(f"The audio clip {name} is damaged: {lost:.1f} seconds are left out.", stacklevel=2)
