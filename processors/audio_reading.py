"""Reading sound as one channel at the rate that a model hears."""

import warnings
from collections.abc import Mapping
from math import gcd
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from .audio_decoding import Sound, as_floats, decode, require_short
from .input_limits import DEFAULT_LIMITS, Limits
from .media_sources import Unreadable, open_source, source_name

RATES = range(1000, 768_001)
PASSBAND = 0.9  # of the lower Nyquist frequency. From there on, the filter falls to nothing at that frequency
MARGIN_SECONDS = 0.1  # the filter's reach is far shorter
LOUDEST = 16.0  # floats may pass 1 a little; far more means that they are on an integer scale


def read_audio(
    source: Any,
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
        ValueError: If the source is empty, cut off or not audio. It names the source.
    """
    name, enough = audio_name(source), None if max_seconds is None else max_seconds + MARGIN_SECONDS
    try:
        if is_array_clip(source):
            samples, rate = _from_array(source, array_rate or sample_rate)
        else:
            with open_source(source, "audio clip", allow_urls) as file:
                samples, rate = decode(file, enough, limits)
        _check(samples, rate, sample_rate)
        require_short(len(samples) / rate, limits)
    except Unreadable as error:
        raise ValueError(f"The audio clip {name} {error}") from error
    if max_seconds is None or enough is None or len(samples) <= max_seconds * rate:
        return resample(samples, rate, sample_rate)
    warnings.warn(f"The audio clip {name} is longer than {max_seconds:g} seconds. The rest is left out.", stacklevel=2)
    return resample(samples[: int(enough * rate)], rate, sample_rate)[: round(max_seconds * sample_rate)]


def audio_name(source: Any) -> str:
    return "given as an array" if is_array_clip(source) else source_name(source)


def is_array_clip(source: Any) -> bool:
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


def _check(samples: np.ndarray, *rates: Any) -> None:
    if not len(samples):
        raise Unreadable("holds no sound. Record or copy it again.")
    for rate in rates:
        if not isinstance(rate, Integral) or int(rate) not in RATES:
            raise Unreadable(f"cannot have a rate of {rate!r}. Give {RATES[0]} to {RATES[-1]} samples a second.")
    if not (peak := np.abs(samples).max()) <= LOUDEST:
        raise Unreadable(f"has samples of size {peak}. Scale them to lie from -1 to 1.")


def resample(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    """By the Fourier transform, which is exact for any two rates and lets nothing fold back from above the band."""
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
