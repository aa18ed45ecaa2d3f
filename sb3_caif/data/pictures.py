"""Reading a user's goal or mask into an observation space, and writing an observation as an image file."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from PIL import Image, ImageCms, ImageOps

from sb3_caif.data.images import ImageLayout, resize_arrays

Picture = np.ndarray | Image.Image | str | os.PathLike

MAX_PIXELS = 64_000_000
MAX_FLOAT_LABEL = 32  # 8-bit pixels that all fit a float space as narrow as this are labels, not levels
MAX_WORD = 2**16 - 1
GREY_WEIGHTS = (0.2125, 0.7154, 0.0721)  # those of Gymnasium's GrayscaleObservation, not Pillow's


def read_picture(picture: Picture, layout: ImageLayout) -> np.ndarray:
    """Return an opaque ``picture`` as an element of the layout's space."""
    image, alpha = read_picture_and_alpha(picture, layout)
    if alpha is not None:
        raise ValueError("The picture has transparent pixels. Only a goal may: its alpha channel is its mask.")
    return image


def read_picture_and_alpha(picture: Picture, layout: ImageLayout) -> tuple[np.ndarray, np.ndarray | None]:
    """Return ``picture`` as an element of the layout's space, and its (height, width) mask if it has one."""
    try:
        pixels, alpha = _read_pixels(picture, layout)
        image = layout.from_channels_first(_resize_to_layout(_convert_values(pixels, layout), layout))
        return image, None if alpha is None else read_mask(alpha, layout)
    except FileNotFoundError:
        raise
    except (OSError, EOFError, ValueError, Image.DecompressionBombError) as error:
        name = picture if isinstance(picture, str | os.PathLike) else f"this {type(picture).__name__}"
        raise ValueError(f"Cannot use {name} as a goal picture: {error}") from error


def read_picture_size(picture: Any) -> tuple[int, ...]:
    """The height and width of a picture or a mask."""
    source = _open(np.asarray(picture) if isinstance(picture, list | tuple) else picture)
    if isinstance(source, Image.Image):
        return source.height, source.width
    return source.shape[1:] if source.ndim == 3 and np.argmin(source.shape) == 0 else source.shape[:2]


def read_mask(mask: Any, layout: ImageLayout) -> np.ndarray:
    """A (height, width) boolean array from a mask that is True or white, and opaque, where the goal matters."""
    try:
        source = _open(np.asarray(mask) if isinstance(mask, list | tuple) else mask)
        if isinstance(source, Image.Image):
            pixels, alpha = _decode(source)
            source = pixels.max(0) if alpha is None else pixels.max(0) * alpha if pixels.any() else alpha
        if source.ndim == 3:
            source = source.max(int(np.argmin(source.shape)))
        if source.ndim != 2 or not np.isfinite(source).all():
            raise ValueError(f"its shape is {source.shape}, and it must be a finite array of {layout.shape[1:]}.")
        weights = _resize_to_layout(source[None].astype(np.float32), layout)[0]
    except (OSError, EOFError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot use the mask: {error}") from error
    return _require_selection(weights > max(float(source.max()), 0) / 2)


def read_vector_mask(mask: Any, space: spaces.Box) -> np.ndarray:
    """A boolean array with the shape of ``space``."""
    array = np.asarray(_open(mask) if isinstance(mask, str | os.PathLike) else mask)
    if array.shape != space.shape or not np.isin(array, (0, 1)).all():
        raise ValueError(f"The mask must hold True or False in the shape {space.shape}, but it is {array.tolist()}.")
    return _require_selection(array.astype(bool))


def read_vector(goal: Any, space: spaces.Box) -> np.ndarray:
    """One goal as an element of a space of vectors."""
    given = np.array(_open(goal) if isinstance(goal, str | os.PathLike) else goal, dtype=np.float64)
    vector = given.astype(space.dtype) if np.isfinite(given).all() else given
    if not (np.isfinite(given).all() and space.contains(vector) and np.allclose(vector, given)):
        raise ValueError(f"The goal {goal} is not a finite element of the observation space {space}.")
    return vector


def to_rgb(image: Image.Image) -> Image.Image:
    """An image of any mode, upright and in 8-bit sRGB."""
    pixels = _decode(image)[0]
    levels = pixels if pixels.dtype == np.uint8 else np.rint(pixels / 257).astype(np.uint8)
    return Image.fromarray(levels.transpose(1, 2, 0).squeeze()).convert("RGB")


def to_levels(values: np.ndarray, layout: ImageLayout) -> np.ndarray:
    """Values of the layout's space as uint8 levels, for display."""
    return np.rint((values.astype(np.float32) - layout.low) * (255 / layout.span)).clip(0, 255).astype(np.uint8)


def to_image(frame: np.ndarray, remedy: str = "Scale them to 0-255 and convert them.") -> Image.Image:
    """An array of integers in any layout as a PIL image with the same values: 8-bit grey or RGB, or 16-bit grey."""
    if np.ndim(frame) not in (2, 3):
        raise ValueError(f"Expected an image, but got {frame!r}.")
    layout = ImageLayout.from_space(spaces.Box(0, 255, frame.shape, np.uint8))
    limit = {1: MAX_WORD, 3: 255}.get(layout.shape[0], -1)
    if frame.dtype.kind not in "biu" or frame.min() < 0 or frame.max() > limit:
        raise ValueError(
            f"Expected uint8 RGB pixels, or grey ones of up to 16 bits, not {frame.dtype} of shape {frame.shape}. "
            f"{remedy}"
        )
    dtype = np.uint16 if frame.dtype.itemsize > 1 and limit == MAX_WORD else np.uint8
    return Image.fromarray(layout.to_channels_first(frame[None])[0].transpose(1, 2, 0).squeeze().astype(dtype))


def _require_selection(mask: np.ndarray) -> np.ndarray:
    if not mask.any():
        raise ValueError("The mask is empty. It must be True, white or opaque where the goal matters.")
    return mask


def _open(source: Any) -> Any:
    """An array or a PIL image."""
    if isinstance(source, np.ndarray | Image.Image):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"A picture is an array, a PIL image or a path, not {type(source).__name__}.")
    path = Path(source).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"The file {path} does not exist.")
    if path.suffix.lower() == ".npy":
        return np.array(np.load(path, mmap_mode="r"))  # mapping checks the header against the size of the file
    return Image.open(io.BytesIO(path.read_bytes()))


def _decode(image: Image.Image) -> tuple[np.ndarray, np.ndarray | None]:
    """Upright (channels, height, width) pixels, as 8-bit sRGB or in their own depth, and the alpha channel if used."""
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it is {image.width}x{image.height}, and the limit is 64 megapixels.")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)[None], None
    alpha = np.asarray(image.convert("RGBA"))[..., 3] / 255 if image.has_transparency_data else np.ones(1)
    profile = image.info.get("icc_profile")
    if profile and image.mode not in ("1", "L", "LA"):
        colours = image if image.mode == "CMYK" else image.convert("RGB")
        try:
            converted = ImageCms.profileToProfile(
                colours, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
        except ImageCms.PyCMSError as error:
            raise ValueError(f"its colour profile is invalid: {error}") from error
        image = converted or image
    return np.asarray(image.convert("RGB")).transpose(2, 0, 1), alpha if alpha.min() < 0.5 else None


def _read_pixels(picture: Picture, layout: ImageLayout) -> tuple[np.ndarray, np.ndarray | None]:
    source = _open(picture)
    if isinstance(source, Image.Image):
        if source.mode == "P" and layout.shape[0] == 1 and layout.span < 255:  # a label map's palette is only a legend
            return np.asarray(ImageOps.exif_transpose(source))[None], None
        return _decode(source)
    if source.shape == layout.space.shape:
        return layout.to_channels_first(source[None])[0], None
    if source.ndim not in (2, 3):
        raise ValueError(f"its shape is {source.shape}, and observations have the shape {layout.space.shape}.")
    pixels = source[None] if source.ndim == 2 else source if np.argmin(source.shape) == 0 else source.transpose(2, 0, 1)
    if pixels.dtype == np.uint8 and len(pixels) in (2, 4) and len(pixels) != layout.shape[0]:
        return _decode(Image.fromarray(pixels.transpose(1, 2, 0)))
    return pixels, None


def _convert_values(pixels: np.ndarray, layout: ImageLayout) -> np.ndarray:
    """Integers that fit an integer space are its values. Other integers are levels between the bounds of the space."""
    space, channel_count, source_dtype = layout.space, layout.shape[0], pixels.dtype
    low, high, is_float_space = space.low.min(), space.high.max(), space.low.dtype.kind == "f"
    if len(pixels) == 3 and channel_count == 1:
        grey = np.tensordot(GREY_WEIGHTS, pixels, 1)[None]
        pixels = grey if source_dtype.kind == "f" else np.rint(grey).astype(source_dtype)
    if len(pixels) not in (1, channel_count):
        raise ValueError(f"observations have {channel_count} channels, so give the goal as an array of {space.shape}.")
    pixels = np.broadcast_to(pixels, (channel_count, *pixels.shape[1:]))
    fits = bool(low <= pixels.min() and pixels.max() <= high)
    found = f"It holds {source_dtype} values from {pixels.min()} to {pixels.max()}"
    if source_dtype.kind == "f":
        # Floats for an integer space could run to 1 or to 255, so they are not guessed at.
        if not (is_float_space and fits) or (high == 255 and 0 < pixels.max() <= 1):
            raise ValueError(f"it must be uint8 pixels or have the scale of {space}. {found}.")
        return pixels.astype(space.dtype)
    if source_dtype == np.uint8:
        if is_float_space and not space.is_bounded():
            raise ValueError(f"8-bit pixels have no scale in the unbounded space {space}. Give an array or .npy file.")
        is_binary = high == 1 and not fits and np.isin(pixels, (0, 255)).all()
        is_labels = fits and low == 0 and high <= MAX_FLOAT_LABEL
        if (is_float_space and not is_labels) or is_binary or (low < 0 and high < 255):
            return layout.from_levels(pixels)
        if layout.span > 255 and space.low.dtype.itemsize <= 2:
            raise ValueError(f"8-bit pixels do not resolve {space}. Save it with 16 bits, as save_goal does.")
    elif source_dtype.itemsize > 1 and high == 255 and (space.dtype == np.uint8 or not fits):
        if pixels.min() >= 0 and pixels.max() <= MAX_WORD and source_dtype != np.int64:  # a 16-bit file
            return layout.from_levels(pixels, MAX_WORD)
    elif source_dtype == np.uint16 and is_float_space and not fits and high <= 1:
        return layout.from_levels(pixels, MAX_WORD)
    if not fits:
        raise ValueError(f"it must have the scale of {space}. {found}.")
    return pixels.astype(space.dtype)


def _resize_to_layout(pixels: np.ndarray, layout: ImageLayout) -> np.ndarray:
    (source_height, source_width), (height, width) = pixels.shape[1:], layout.shape[1:]
    tolerance = max(height, width, source_height / 2, source_width / 2)  # a source pixel, or half an observed one
    if abs(source_width * height - source_height * width) > tolerance:
        raise ValueError(
            f"its shape is {source_width}x{source_height} and observations are {width}x{height}: "
            "crop it to the same aspect ratio."
        )
    return resize_arrays(pixels, (height, width))
