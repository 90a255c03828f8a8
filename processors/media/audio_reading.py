"""Decoding audio to mono samples at a given sampling rate."""

import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from fractions import Fraction
from itertools import groupby
from math import gcd, inf
from numbers import Integral, Real
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from ...utils.checks import InputError
from .audio_decoding import Sound, as_floats, sound_blocks
from .input_limits import DEFAULT_LIMITS, Limits
from .media_sources import FileSource, Unreadable, open_source, require_short, source_name

RATES = range(1000, 768_001)
PASSBAND = 0.9  # of the lower Nyquist frequency. From there on, the filter falls to nothing at that frequency
MARGIN_SECONDS = 0.1  # the filter's reach is far shorter
BLOCK_SAMPLES = 2**21  # about so many are resampled at once
LOUDEST = 16.0  # floats may pass 1 a little; far more means that they are on an integer scale

AudioSource = FileSource | np.ndarray | torch.Tensor | Mapping[str, object] | Sequence[object]


def read_audio(
    source: AudioSource,
    sample_rate: int = 16000,
    *,
    array_rate: int | None = None,
    max_seconds: float | None = None,
    allow_urls: bool = False,
    limits: Limits = DEFAULT_LIMITS,
) -> np.ndarray:
    """Mono float32 samples at `sample_rate`, from -1 to 1. The argument is not changed.

    Args:
        source: A file's path, its bytes or a binary file object; or an array or tensor, best with its rate: as a pair
            in either order, or as a dict with `array` and `sampling_rate`.
        array_rate: The rate of an array that comes without one. By default `sample_rate`.
        max_seconds: Cut a longer clip, with a warning. The rest is not decoded.
        allow_urls: Also take an http or https address, and fetch it.
        limits: A clip that is longer than their `audio_seconds` is refused.

    Raises:
        InputError: If the source is empty, cut off or not audio. It names the source.
    """
    name, enough = audio_name(source), inf if max_seconds is None else max_seconds + MARGIN_SECONDS
    content = bytearray()  # it grows in place, where joining the blocks would take twice the memory
    try:
        with closing(_blocks(source, array_rate or sample_rate, allow_urls, limits)) as blocks:
            for rate, run in groupby(_checked(blocks, sample_rate, enough, limits), attrgetter("rate")):
                for samples in _resampled((block.samples for block in run), rate, sample_rate):
                    content += samples.tobytes()
        if not content:
            raise Unreadable("holds no sound. Record or copy it again.")
    except Unreadable as error:
        raise InputError(f"The audio clip {name} {error}") from error
    samples = np.frombuffer(content, np.float32)
    if max_seconds is None or len(samples) <= round(max_seconds * sample_rate):
        return samples
    warnings.warn(f"The audio clip {name} is longer than {max_seconds:g} seconds. The rest is left out.", stacklevel=2)
    return samples[: round(max_seconds * sample_rate)]


def _blocks(source: object, array_rate: int, allow_urls: bool, limits: Limits) -> Generator[Sound, None, None]:
    if is_array_clip(source):
        yield _from_array(source, array_rate)
    else:
        with open_source(source, "audio clip", allow_urls) as file:
            yield from sound_blocks(file, source_name(source), limits)


def audio_name(source: object) -> str:
    return "given as an array" if is_array_clip(source) else source_name(source)


def is_array_clip(source: object) -> bool:
    """Whether this is one clip's samples, with or without their rate, and not a file or a list of clips."""
    if isinstance(source, list | tuple):
        return any(isinstance(part, Real) for part in source[:2])
    return isinstance(source, np.ndarray | torch.Tensor | Mapping)


def _from_array(source: Any, rate: Any) -> Sound:
    if isinstance(source, Mapping):
        if not {"array", "sampling_rate"} <= source.keys():
            raise Unreadable(f"has the keys {[*source]}. Give 'array' and 'sampling_rate'.")
        source, rate = source["array"], source["sampling_rate"]
    elif isinstance(source, list | tuple) and len(source) == 2 and not all(isinstance(part, Real) for part in source):
        source, rate = source[::-1] if isinstance(source[0], Real) else source
    if isinstance(source, torch.Tensor):
        source = (source.float() if source.is_floating_point() else source).numpy(force=True)
    values = np.asarray(source)
    if values.dtype.kind != "f" and values.dtype not in (np.uint8, np.int16, np.int32):
        raise Unreadable(f"holds {values.dtype}, whose range is not known. Give floats from -1 to 1, or int16.")
    if values.ndim not in (1, 2):
        raise Unreadable(f"has the shape {values.shape}. Give (samples,), with the channels before or after if any.")
    samples = as_floats(values)
    if samples.ndim == 2:
        samples = samples.mean(int(np.argmin(samples.shape))) if samples.size else samples.ravel()
    return Sound(samples, int(rate) if isinstance(rate, float) and rate.is_integer() else rate)


def _checked(blocks: Iterable[Sound], sample_rate: int, enough: float, limits: Limits) -> Iterator[Sound]:
    """Validate the blocks, and stop after `enough` seconds."""
    seconds = Fraction()
    for samples, rate in blocks:
        for one in (rate, sample_rate):
            if not isinstance(one, Integral) or int(one) not in RATES:
                raise Unreadable(f"cannot have a rate of {one!r}. Give {RATES[0]} to {RATES[-1]} samples a second.")
        if not (peak := np.abs(samples).max(initial=0)) <= LOUDEST:
            raise Unreadable(f"has samples of size {peak}. Scale them to lie from -1 to 1.")
        wanted, seconds = min(len(samples), (enough - seconds) * rate), seconds + Fraction(len(samples), int(rate))
        require_short(float(seconds), limits)  # a file need not state its length
        yield Sound(samples[: int(wanted)], rate)
        if seconds >= enough:
            return


def _resampled(blocks: Iterable[np.ndarray], rate: int, new_rate: int) -> Iterator[np.ndarray]:
    """Resample in steps of whole seconds, with one second of overlap on each side to avoid edge artifacts."""
    step, before = max(2, BLOCK_SAMPLES // rate), 0  # seconds
    waiting, count = [np.zeros(0, np.float32)], 0
    for block in blocks:
        waiting.append(block)
        count += len(block)
        while count >= (needed := (before + step + 1) * rate):
            samples = np.concatenate(waiting) if len(waiting) > 1 else waiting[0]
            yield resample(samples[:needed], rate, new_rate)[before * new_rate : (before + step) * new_rate]
            waiting, before = [samples[needed - 2 * rate :]], 1
            count = len(waiting[0])
    if count:
        yield resample(np.concatenate(waiting), rate, new_rate)[before * new_rate :]


def resample(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    """Resample by FFT, which is exact for any two rates and does not alias."""
    if rate == new_rate:
        return samples
    period = rate // gcd(rate, new_rate)
    length = len(samples) + int(MARGIN_SECONDS * rate)  # or the end would wrap round into the start
    length += -length % period
    new_length = length * new_rate // rate
    spectrum = np.fft.rfft(samples.astype(np.float64), length)[: min(length, new_length) // 2 + 1]
    falling = (np.linspace(0, 1, len(spectrum)) - PASSBAND).clip(min=0) / (1 - PASSBAND)
    result = np.fft.irfft(spectrum * np.cos(np.pi / 2 * falling) ** 2, new_length) * (new_length / length)
    return result[: max(1, round(len(samples) * new_rate / rate))].astype(np.float32)
