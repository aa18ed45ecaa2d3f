"""One key of an observation: how its arrays are checked, stored and given to a network."""

import math
from abc import ABC, abstractmethod
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from pydantic import Field

from sb3_caif.data.images import MIN_SIDE, ImageLayout, Region, is_image_shape, resize_arrays, resize_images
from sb3_caif.data.pictures import read_mask, read_picture_and_alpha, read_picture_size, read_vector, read_vector_mask
from sb3_caif.settings import Count, Integer, check_value

Side = Annotated[Integer, Field(ge=MIN_SIDE)]
MAX_LABEL = 10  # images whose values never exceed this, in a space up to 255, are not pixels
NUMERIC_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class View(NamedTuple):
    """What a goal wrapper does to a camera's frames."""

    source_shape: tuple[int, ...]  # as the camera delivers them
    crop: Region | None


def copy_checked(value: Any, space: spaces.Space, key: str) -> np.ndarray:
    """A copy of ``value``, unless a vector environment would broadcast it or lose values in casting it."""
    try:
        array = np.array(value)
    except ValueError:
        raise ValueError(
            f"The environment returned a ragged '{key}', which disagrees with its space {space}."
        ) from None
    is_cast = array.dtype != space.dtype and np.dtype(space.dtype).kind != "f"
    if array.shape != space.shape or array.dtype.kind not in "biuf" or (is_cast and not _is_exact(array, space)):
        raise ValueError(
            f"The environment returned '{key}' with shape {array.shape} and dtype {array.dtype}, "
            f"which disagrees with its space {space}."
        )
    return array


def _is_exact(array: np.ndarray, space: spaces.Space) -> bool:
    with np.errstate(invalid="ignore"):
        return bool((array.astype(space.dtype) == array).all())


class Sensor(ABC):
    """Turns the arrays of one key into stored frames of ``shape`` and ``dtype``, and those into network inputs."""

    space: Any
    shape: tuple[int, ...]
    dtype: np.dtype
    input_shape: tuple[int, ...]
    mask_shape: tuple[int, ...]

    @abstractmethod
    def read(self, array: np.ndarray, key: str) -> tuple[np.ndarray, bool]:
        """One array or a batch as (n, *shape), and whether it was a batch. Errors call it ``key``."""

    @abstractmethod
    def read_goal(self, goal: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """A goal in any form that a wrapper takes, as (1, *shape), and the mask in its alpha channel."""

    @abstractmethod
    def read_mask(self, mask: Any) -> np.ndarray:
        """A mask in any form that a wrapper takes, as the wrapper puts it in observations."""

    @abstractmethod
    def preprocess(self, batch: th.Tensor) -> th.Tensor:
        """``read`` without its checks, for a batch in the environment's own layout."""

    @abstractmethod
    def to_input(self, frames: th.Tensor) -> th.Tensor:
        """Stored frames as (n, *input_shape) network inputs."""

    @abstractmethod
    def to_observation(self, frame: np.ndarray) -> np.ndarray:
        """One stored frame as an array that ``read`` takes."""

    @abstractmethod
    def to_weights(self, masks: np.ndarray) -> np.ndarray:
        """(n, *mask_shape) masks as float32 weights that multiply stored frames."""

    @abstractmethod
    def accepts(self, space: spaces.Space) -> bool:
        """Whether arrays from ``space`` mean what this sensor's do."""

    def reduce_masks(self, masks: th.Tensor) -> th.Tensor:
        """Boolean masks in ``mask_shape``, if they have the size of the camera from which the frames are derived."""
        return masks

    def check_sample(self, frames: np.ndarray, key: str) -> None:  # noqa: B027
        """Refuse a sample of stored frames which shows that the space misdescribes them."""

    def _check_values(self, batch: np.ndarray, key: str) -> None:
        if batch.dtype.kind == "f" and not np.isfinite(batch).all():
            raise ValueError(f"'{key}' holds a value that is not finite.")
        is_cast = batch.dtype != self.space.dtype and self.space.dtype.kind != "f"
        if batch.dtype.kind not in "biuf" or (is_cast and not _is_exact(batch, self.space)):
            raise ValueError(f"'{key}' has dtype {batch.dtype}, which disagrees with its space {self.space}.")


class VectorSensor(Sensor):
    """Numbers in any shape, flattened. A ``Discrete`` value reaches the networks as a one-hot vector."""

    def __init__(self, space: Any) -> None:
        self.space, self.shape, self.mask_shape = space, (math.prod(space.shape),), space.shape
        self.dtype = np.promote_types(space.dtype, np.float32)  # float64 where float32 would lose digits
        self.input_shape = (int(space.n),) if isinstance(space, spaces.Discrete) else self.shape

    def read(self, array: np.ndarray, key: str) -> tuple[np.ndarray, bool]:
        is_batch = array.ndim > len(self.space.shape)
        if array.shape[is_batch:] != self.space.shape:
            raise ValueError(f"'{key}' has shape {array.shape}, which disagrees with its space {self.space}.")
        self._check_values(array, key)
        return array.reshape(-1, *self.shape).astype(self.dtype), is_batch

    def read_goal(self, goal: Any) -> tuple[np.ndarray, None]:
        return self.read(read_vector(goal, self.space), "goal")[0], None

    def read_mask(self, mask: Any) -> np.ndarray:
        return read_vector_mask(mask, self.space)

    def preprocess(self, batch: th.Tensor) -> th.Tensor:
        return batch.reshape(-1, *self.shape).to(getattr(th, self.dtype.name))

    def to_input(self, frames: th.Tensor) -> th.Tensor:
        if not isinstance(self.space, spaces.Discrete):
            return frames
        return (frames - int(self.space.start) == th.arange(self.input_shape[0], device=frames.device)).float()

    def to_observation(self, frame: np.ndarray) -> np.ndarray:
        return frame.reshape(self.space.shape).astype(self.space.dtype)

    def to_weights(self, masks: np.ndarray) -> np.ndarray:
        return masks.reshape(-1, *self.shape).astype(np.float32)

    def accepts(self, space: spaces.Space) -> bool:
        is_unbounded = (
            isinstance(self.space, spaces.Box) and not (self.space.bounded_below | self.space.bounded_above).any()
        )
        return space == self.space or bool(
            is_unbounded and isinstance(space, spaces.Box) and space.shape == self.space.shape
        )


class ImageSensor(Sensor):
    """Images, stored channel-first with all the levels of their space.

    :param image_size: An image with over twice ``image_size`` squared pixels is reduced to about that square's area.
    :param view: How the goal wrapper derived ``space`` from a camera, whose own frames are then accepted too.
    """

    def __init__(self, space: spaces.Space, image_size: int | None = None, view: View | None = None) -> None:
        self.layout = layout = ImageLayout.from_space(space)
        self.space = layout.space
        channels, height, width = layout.shape
        ratio = math.sqrt(height * width) / image_size if image_size else 1.0
        self._size = (height, width) if ratio**2 <= 2 else (max(1, int(height / ratio)), max(1, int(width / ratio)))
        self.shape = self.input_shape = (channels, *self._size)
        self.mask_shape = (height, width)
        dtype = layout.space.low.dtype
        is_compact = dtype.kind in "iu" and dtype.itemsize <= 2
        self.dtype = np.dtype(np.uint8 if dtype.kind == "b" else dtype if is_compact else np.float32)
        self._is_bytes = self.dtype == np.uint8 and (layout.low, layout.span) == (0, 255)
        self._bounds = float(layout.space.low.min()) - 1e-4, float(layout.space.high.max()) + 1e-4
        self.set_view(view)

    def set_view(self, view: View | None) -> None:
        """Accept the frames of the camera from which ``view`` derives ``space``."""
        self.view, self.source = view, self.layout if view is None else self._make_layout(view.source_shape)

    def reduce_masks(self, masks: th.Tensor) -> th.Tensor:
        if self.view is None or not tuple(masks.shape[-2:]) == self.source.shape[1:] != self.mask_shape:
            return masks
        return resize_images(masks.float(), self.layout.shape[1:], self.view.crop) > 0.5

    def read(self, array: np.ndarray, key: str) -> tuple[np.ndarray, bool]:
        is_batch = array.ndim > len(self.space.shape)
        batch = array if is_batch else array[None]
        self._check_values(batch, key)
        if not self._is_bytes and (batch.min() < self._bounds[0] or batch.max() > self._bounds[1]):
            raise ValueError(f"'{key}' spans {batch.min()} to {batch.max()}, outside its space {self.space}.")
        frames = self._to_channels_first(batch, key).astype(self.dtype, copy=False)
        for size, crop in self._plan_resizes(frames.shape[1:]):
            frames = resize_arrays(frames, size, crop)
        return frames, is_batch

    def _to_channels_first(self, batch: Any, key: str) -> Any:
        # SB3 trains on transposed images, while users pass `predict` what the environment or its camera returns.
        given = tuple(batch.shape[1:])
        for shape in (self.layout.shape, self.source.shape, self.shape):
            if shape in (given, (1, *given)):
                return batch.reshape(-1, *shape)
            if given == (*shape[1:], shape[0]):
                return batch.swapaxes(1, 3).swapaxes(2, 3)
        camera = f" and with its camera's shape {self.source.space.shape}" if self.view else ""
        raise ValueError(f"'{key}' has shape {given}, which disagrees with its space {self.space}{camera}.")

    def _plan_resizes(self, shape: tuple[int, ...]) -> list[tuple[tuple[int, int], Region | None]]:
        """The wrapper's crop and resize if a frame of ``shape`` has not had them, and then this sensor's own."""
        if self.view is not None and shape == self.source.shape != self.layout.shape:
            return [(self.layout.shape[1:], self.view.crop), (self._size, None)]
        return [(self._size, None)]

    def apply_view(self, image: np.ndarray) -> np.ndarray:
        """One frame of the camera, cropped and resized into ``space``."""
        frames = self.source.to_channels_first(image[None]).astype(self.dtype, copy=False)
        return self.to_observation(resize_arrays(frames, self.layout.shape[1:], self.view and self.view.crop)[0])

    def read_goal(self, goal: Any) -> tuple[np.ndarray, np.ndarray | None]:
        shapes = [sorted(layout.space.shape) for layout in (self.layout, self.source)] + [sorted(self.shape)]
        has_own_dtype = isinstance(goal, np.ndarray) and goal.dtype == self.space.dtype == self.dtype != np.float32
        if has_own_dtype and sorted(goal.shape) in shapes:
            return self.read(goal, "goal")[0], None
        image, alpha = read_picture_and_alpha(goal, self._choose_layout(goal))
        return self.read(image, "goal")[0], None if alpha is None else self.read_mask(alpha)

    def read_mask(self, mask: Any) -> np.ndarray:
        layout = self._choose_layout(mask)
        selected = read_mask(mask, layout)
        if self.view is None or layout is self.layout:
            return selected
        return read_mask(resize_arrays(selected.astype(np.float32), self.layout.shape[1:], self.view.crop), self.layout)

    def preprocess(self, batch: th.Tensor) -> th.Tensor:
        frames = self._to_channels_first(batch, "observation").to(getattr(th, self.dtype.name))
        for size, crop in self._plan_resizes(tuple(frames.shape[1:])):
            frames = resize_images(frames, size, crop)
        return frames

    def to_input(self, frames: th.Tensor) -> th.Tensor:
        """Levels from 0 to 255, which are whole only if the space's own are."""
        return frames if self._is_bytes else (frames.float() - self.layout.low) * (255 / self.layout.span)

    def to_observation(self, frame: np.ndarray) -> np.ndarray:
        image = self.layout.from_channels_first(frame).astype(self.space.dtype)
        return image.clip(self.space.low.min(), self.space.high.max()) if self.dtype.kind == "f" else image

    def to_weights(self, masks: np.ndarray) -> np.ndarray:
        return resize_arrays(masks[:, None].astype(np.float32), self._size)

    def accepts(self, space: spaces.Space) -> bool:
        if not (isinstance(space, spaces.Box) and is_image_shape(space.shape) and space.dtype == self.space.dtype):
            return False
        layout = ImageLayout.from_space(space)
        has_same_scale = (layout.low, layout.span) == (self.layout.low, self.layout.span) or not self.space.is_bounded()
        return has_same_scale and layout.shape in (self.layout.shape, self.source.shape)

    def check_sample(self, frames: np.ndarray, key: str) -> None:
        low, high = frames.min(), frames.max()
        if low == high or (self.layout.span == 255 and self.space.is_bounded() and low >= 0 and high <= MAX_LABEL):
            raise ValueError(
                f"Every '{key}' image so far is blank: its values lie from {low} to {high} in the space {self.space}. "
                "Declare the true bounds, such as Box(0, 1) for fractions or Box(0, 10) for labels. For MiniGrid's "
                "tile codes, use minigrid.wrappers.RGBImgPartialObsWrapper."
            )

    def _make_layout(self, shape: tuple[int, ...]) -> ImageLayout:
        low, high = self.space.low.min(), self.space.high.max()
        return ImageLayout.from_space(spaces.Box(low, high, tuple(shape), self.space.dtype))

    def _choose_layout(self, picture: Any) -> ImageLayout:
        """A picture with the size of the observations is one already. Any other shows the camera's whole frame."""
        is_observed = self.view is None or read_picture_size(picture) == self.layout.shape[1:] != self.source.shape[1:]
        return self.layout if is_observed else self.source


def make_camera_sensor(space: spaces.Box, size: Any, crop: Any) -> ImageSensor:
    """The sensor for images from ``space`` after cropping and resizing them.

    :param size: The shorter side, ``(height, width)``, or None for that of the crop.
    :param crop: ``(left, top, right, bottom)``, or None for the whole image.
    """
    layout = ImageLayout.from_space(space)
    channels, height, width = layout.shape
    if crop is not None:
        left, top, right, bottom = crop = check_value("crop", crop, tuple[Count, Count, Count, Count])
        if not (left + MIN_SIDE <= right <= width and top + MIN_SIDE <= bottom <= height):
            raise ValueError(
                f"crop must be (left, top, right, bottom), {MIN_SIDE} pixels a side or more, inside the "
                f"{width}x{height} image, but it is {crop}."
            )
        height, width = bottom - top, right - left
    if isinstance(size, list | tuple):
        height, width = check_value("size", size, tuple[Side, Side])
    elif size is not None:
        scale = check_value("size", size, Side) / min(height, width)
        height, width = round(height * scale), round(width * scale)
    if crop is None and (height, width) == layout.shape[1:]:
        return ImageSensor(space)
    shape = layout.from_channels_first(np.empty((channels, height, width), bool)).shape
    return ImageSensor(
        spaces.Box(space.low.min(), space.high.max(), shape, space.low.dtype.type), view=View(space.shape, crop)
    )
