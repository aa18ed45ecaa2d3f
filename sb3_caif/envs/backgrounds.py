"""Clips to play behind a scene: a user's videos or frames, or moving views over photographs."""

import functools
import itertools
import os
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from sb3_caif.data.pictures import to_rgb

PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")  # in scikit-image; public domain or CC0
VIDEO_SUFFIXES = {".avi", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}
FRAME_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".webp"}
MAX_FRAME_COUNT = 1000  # of a clip: an episode of dm_control shows no more
CROP_COUNT = 200


def read_clips(directory: str | os.PathLike, size: int) -> list[np.ndarray]:
    """Each video and directory of frames under ``directory``, as (T, size, size, 3) uint8, cropped to the centre."""
    root = Path(directory).expanduser()
    if not root.is_dir():
        raise FileNotFoundError(f"The backgrounds directory {root} does not exist.")
    if (root / "JPEGImages").is_dir():  # DAVIS, whose other directories hold masks
        root /= "JPEGImages"
    visible = (path for path in root.rglob("*") if not any(p.startswith(".") for p in path.relative_to(root).parts))
    # Shorter names first, so that 2.jpg comes before 10.jpg.
    paths = sorted(filter(Path.is_file, visible), key=lambda path: (path.parent, len(path.stem), path.name))
    videos = [_make_clip(_read_video(path), size) for path in paths if path.suffix.lower() in VIDEO_SUFFIXES]
    frames = itertools.groupby((path for path in paths if path.suffix.lower() in FRAME_SUFFIXES), lambda p: p.parent)
    clips = videos + [_make_clip(map(_read_frame, group), size) for _, group in frames]
    if not clips:
        raise ValueError(f"{root} holds no video or frame. Known: {' '.join(sorted(VIDEO_SUFFIXES | FRAME_SUFFIXES))}")
    return clips


@functools.cache
def make_default_clips(size: int) -> list[np.ndarray]:
    """A view that pans and zooms over each of four photographs."""
    photographs = (_read_frame(Path(str(files("skimage") / "data" / name))) for name in PHOTOGRAPHS)
    return [_make_clip(_generate_crops(photograph), size) for photograph in photographs]


def _generate_crops(photograph: Image.Image) -> Iterable[Image.Image]:
    for phase in np.linspace(0, np.pi, CROP_COUNT):
        side = min(photograph.size) * (0.55 + 0.15 * np.sin(3 * phase))
        left, top = (np.array(photograph.size) - side) * (1 - np.cos([phase, 2 * phase])) / 2
        yield photograph.crop((left, top, left + side, top + side))


def _read_frame(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return to_rgb(image)
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot use {path} as a background: {error}") from error


def _read_video(path: Path) -> Iterable[Image.Image]:
    import imageio.v3 as iio  # of the extra [dm-control]

    try:
        yield from map(Image.fromarray, iio.imiter(path, plugin="FFMPEG"))
    except (OSError, RuntimeError) as error:
        raise ValueError(f"Cannot use {path} as a background: it does not open as a video.") from error


def _make_clip(frames: Iterable[Image.Image], size: int) -> np.ndarray:
    first_frames = itertools.islice(frames, MAX_FRAME_COUNT)
    return np.stack([np.asarray(ImageOps.fit(frame, (size, size), Image.Resampling.BOX)) for frame in first_frames])
