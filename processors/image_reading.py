"""Reading an image as a person sees it: upright, in RGB, with transparency laid on white."""

import os
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    """Decode the whole file. Raises `ValueError`, naming it, if that cannot be done."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path) as image:
                return _to_rgb(ImageOps.exif_transpose(image))
    except FileNotFoundError as error:
        remedy = "Download it first: URLs are not fetched." if "://" in str(path) else "Check the path."
        raise ValueError(f"There is no image file {path}. {remedy}") from error
    except (IsADirectoryError, PermissionError) as error:
        raise ValueError(f"Cannot open the image {path}: {error.strerror}. Give a readable file.") from error
    except UnidentifiedImageError as error:
        raise ValueError(f"{path} is not an image that Pillow reads. Save it as PNG or JPEG.") from error
    except (Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} has over {Image.MAX_IMAGE_PIXELS} pixels. Scale it down first.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise ValueError(f"The image {path} is damaged ({error}). Save or copy it again.") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion would clip these at 255
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        levels = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)  # the others state no range
        white = next((level for level in levels if values.max() <= level), values.max())
        image = Image.fromarray((values.clip(min=0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
