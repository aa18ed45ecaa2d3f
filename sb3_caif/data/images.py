"""The layout of an image space, and the one resize that frames and goals share."""

import functools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces

MIN_SIDE = 16
Region = tuple[int, int, int, int]  # left, top, right, bottom, as in Pillow


def is_image_shape(shape: tuple[int, ...] | None) -> bool:
    """Whether an array of this shape is taken for an image: ``MIN_SIDE`` a side or more, with any channels."""
    return shape is not None and len(shape) in (2, 3) and sorted(shape)[-2] >= MIN_SIDE


@dataclass(frozen=True)
class ImageLayout:
    """Converts between the arrays of an image space and channel-first arrays, and between its values and 0 to 255."""

    space: spaces.Box
    channels_last: bool
    shape: tuple[int, int, int]  # (channels, height, width)
    low: float
    span: float  # of the values that map to 0 to 255; 255 if the space is unbounded

    @classmethod
    def from_space(cls, space: spaces.Space) -> Self:
        """Read the layout of ``space``, or raise a ``ValueError`` that says why it is not an image."""
        if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3):
            hint = 'For a vector observation, use GoalVectorWrapper and "MlpPolicy".'
            hint = "Remove any frame stack: the agent has a state." if len(space.shape or ()) > 3 else hint
            raise ValueError(f"Expected an image, a Box with two or three axes, but got {space}. {hint}")
        if not is_image_shape(space.shape):
            raise ValueError(
                f"An observation of shape {space.shape} is too small to be an image ({MIN_SIDE} pixels a side at "
                "least). If these are MiniGrid's tile codes, wrap it in minigrid.wrappers.RGBImgPartialObsWrapper."
            )
        dims = space.shape if len(space.shape) == 3 else (1, *space.shape)
        channels_last = bool(np.argmin(dims) != 0)  # the rule that Stable-Baselines3 applies
        shape = (dims[2], dims[0], dims[1]) if channels_last else (dims[0], dims[1], dims[2])
        low, high = float(space.low.min()), float(space.high.max())
        is_bounded = 0 < high - low < 1e30  # some environments write the largest float for "unbounded"
        return cls(space, channels_last, shape, low if is_bounded else 0.0, high - low if is_bounded else 255.0)

    def to_channels_first(self, images: Any) -> Any:
        """(n, *space.shape) to (n, channels, height, width), as a view of an array or a tensor."""
        return images.swapaxes(1, 3).swapaxes(2, 3) if self.channels_last else images.reshape(-1, *self.shape)

    def from_channels_first(self, image: np.ndarray) -> np.ndarray:
        """One (channels, height, width) image in the axis order of the space."""
        image = image.transpose(1, 2, 0) if self.channels_last else image[0] if len(self.space.shape) == 2 else image
        return np.ascontiguousarray(image)

    def from_levels(self, levels: np.ndarray, maximum: int = 255) -> np.ndarray:
        """Levels from 0 to ``maximum`` as values between the bounds of the space."""
        values = self.low + levels / maximum * self.span
        return (values if self.space.low.dtype.kind == "f" else np.rint(values)).astype(self.space.dtype)


@functools.lru_cache(maxsize=32)
def _compute_area_weights(source_size: int, target_size: int) -> th.Tensor:
    """(target_size, source_size): the share of each target pixel that each source pixel covers."""
    edges = np.linspace(0, source_size, target_size + 1)[:, None]
    pixels = np.arange(source_size)
    overlap = (np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)).clip(0)
    with th.inference_mode(False):
        return th.tensor(overlap / overlap.sum(1, keepdims=True), dtype=th.float32, device="cpu")


def resize_images(images: th.Tensor, size: tuple[int, int], crop: Region | None = None) -> th.Tensor:
    """Crop (..., height, width) images, then average over areas as Gymnasium's ``ResizeObservation`` does."""
    if crop is not None:
        images = images[..., crop[1] : crop[3], crop[0] : crop[2]]
    if tuple(images.shape[-2:]) == size:
        return images
    rows, columns = (_compute_area_weights(int(images.shape[axis]), size[axis]) for axis in (-2, -1))
    rows, columns = rows.to(images.device), columns.to(images.device)
    resized = rows @ images.to(th.float32, memory_format=th.contiguous_format) @ columns.T
    return (resized if images.is_floating_point() else resized.round()).to(images.dtype)


def resize_arrays(images: np.ndarray, size: tuple[int, int], crop: Region | None = None) -> np.ndarray:
    """:func:`resize_images` for arrays, which may be read-only or have negative strides."""
    if crop is None and images.shape[-2:] == size:
        return images
    is_shareable = images.flags.writeable and min(images.strides) >= 0
    return resize_images(th.from_numpy(images if is_shareable else images.copy()), size, crop).numpy()
