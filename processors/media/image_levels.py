"""Bringing pixels of any depth and range to 8-bit RGB, so that what they show stays visible."""

import numpy as np
import torch
from PIL import Image

from ...utils.checks import InputError

CHANNELS = (1, 2, 3, 4)  # grey and RGB, each without and with alpha
# The usual levels of white, each with the share of it that an image must reach to be taken for one of that range.
WHITES = {1: 0.25, 255: 0.25, 1023: 0.6, 4095: 0.6, 16383: 0.6, 65535: 0.6}
ROUNDING = 1.001
LEAST_CONTRAST = 1 / 8  # of a deep image, as a share of its white
NORMALISED = (-3, -0.5)  # where the lowest value lies after the usual means and deviations


def to_rgb(image: Image.Image) -> Image.Image:
    """Transparent pixels are composited on white."""
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion would clip these at 255
        values = np.asarray(image)
        image = Image.fromarray(np.where(values == image.info.get("transparency"), np.uint8(255), to_bytes(values)))
    if image.has_transparency_data:
        straight = image.convert("LA") if image.mode == "La" else image
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), straight.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def to_bytes(values: np.ndarray) -> np.ndarray:
    black, white = _black_and_white(values[np.isfinite(values)])
    levels = (values.astype(np.result_type(values, np.float32)).clip(black, white) - black) * (255 / (white - black))
    return np.nan_to_num(levels).round().astype(np.uint8)


def _black_and_white(values: np.ndarray) -> tuple[float, float]:
    """The black and white levels: a standard range if the values fill enough of one, else their own."""
    low, high = _bulk_range(values)
    if low == high:
        return 0, _white_of_type(values.dtype, high)
    for white in (1, 65535):  # 8-bit levels in another type are known for certain, however dark they are
        if low >= 0 and 0 < high * 255 / white < 256 and _are_whole(values.clip(low, high) * np.float64(255 / white)):
            return 0, white
    for white, share in WHITES.items():
        if low >= (1 - ROUNDING) * white and share * white <= high <= ROUNDING * white:
            return (0, white) if white <= 255 or high - low >= LEAST_CONTRAST * white else (low, high)
    return low, high


def _bulk_range(values: np.ndarray) -> tuple[float, float]:
    """The lowest and highest value, ignoring a few hot or dead pixels and a negative no-data value."""
    if not values.size:
        return 0, 0
    if values.min() < 0 and (rest := values[values > values.min()]).size and 0 <= rest.min() < rest.max():
        values = rest
    few = max(values.size // 10_000, min(16, values.size // 200))
    low, high = np.partition(values, (few, -1 - few))[[few, -1 - few]]
    return (float(low), float(high)) if low < high else (float(values.min()), float(values.max()))


def _are_whole(levels: np.ndarray) -> bool:
    return bool(levels.max() > 0.5 and np.abs(levels - levels.round()).max() < 1e-3)


def _white_of_type(dtype: np.dtype, largest: float) -> float:
    whites = (65535,) if dtype.str[1:] == "u2" else (1, 255, 65535) if dtype.kind in "bf" else (255, 65535)
    return next((white for white in whites if largest <= white * ROUNDING), largest)


def from_array(array: np.ndarray | torch.Tensor) -> Image.Image:
    values = channels_last(array)
    if values.dtype.kind not in "buif":
        raise InputError(f"An image array must hold numbers; got {values.dtype}.")
    if values.dtype != np.uint8:
        low, high = values.min(), values.max()
        if not np.isfinite([low, high]).all() or (NORMALISED[0] <= low <= NORMALISED[1] and high <= -NORMALISED[0]):
            raise InputError(
                f"An image array has values from {low} to {high}. "
                "Give pixels from 0 to 1 or from 0 to 255, not normalised ones."
            )
        colours, alpha = np.split(values, [3 if values.shape[2] > 2 else 1], axis=2)
        values = np.concatenate([to_bytes(colours), _opacity(alpha)], axis=2)
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)


def _opacity(alpha: np.ndarray) -> np.ndarray:
    """Its range need not be that of the colours, and is never stretched."""
    white = next((white for white in WHITES if alpha.max(initial=0) <= white * 1.1), alpha.max(initial=0))
    return (alpha / np.float32(white) * 255).clip(0, 255).round().astype(np.uint8)


def channels_last(array: np.ndarray | torch.Tensor) -> np.ndarray:
    """Where both would fit, a tensor's channels come first and an array's last, as is usual for each."""
    if isinstance(array, torch.Tensor):
        values, axes = (array.float() if array.is_floating_point() else array).numpy(force=True), (0, 2)
    else:
        values, axes = array, (2, 0)
    if values.size and values.ndim == 2:
        return values[..., None]
    if values.size and values.ndim == 3:
        for counts in ((3,), CHANNELS):
            for axis in axes:
                if values.shape[axis] in counts:
                    return np.moveaxis(values, axis, 2)
    raise InputError(
        f"An image array must be (height, width), with 1 to 4 channels before or after; got {tuple(values.shape)}."
    )
