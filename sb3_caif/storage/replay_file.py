"""Saving and loading a replay: its rows in order, then each distinct frame once."""

import os
import zipfile
from contextlib import suppress
from typing import Any

import numpy as np

from sb3_caif.data.images import resize_arrays
from sb3_caif.data.observations import ObservationCodec
from sb3_caif.data.replay import NO_ROW, SequenceReplay
from sb3_caif.data.sensors import ImageSensor
from sb3_caif.storage.archive import File, add_suffix, read_archive, read_array, write_archive

KIND = "replay"
SUFFIX = ".pkl"  # the name that SB3's callbacks and RL Zoo use; the file is a zip
COLUMNS = ("frame", "goal", "action", "first", "terminal", "previous", "recorded")


def save_replay(replay: SequenceReplay, file: File, spaces: dict[str, Any]) -> None:
    """Write ``replay``, with a description of the ``spaces`` it was collected in."""
    with replay.lock:
        indices = replay.get_indices()
        columns = {name: replay.columns[name][indices] for name in (*COLUMNS, *replay.extra_names)}
        columns["previous"] = np.maximum(columns["previous"] - replay.oldest, NO_ROW)
        slots, inverse = np.unique(np.stack([columns["frame"], columns["goal"]]), return_inverse=True)
        frames, record = [replay.pool[slot] for slot in slots.tolist()], replay.pool.record
    columns["frame"], columns["goal"] = inverse.reshape(2, -1)
    layout = [[key, record[key].base.name, record[key].shape] for key in replay.pool.keys]
    with write_archive(file, SUFFIX, KIND, {"spaces": spaces, "frames": len(slots), "layout": layout}) as archive:
        for name, column in columns.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, column)
        with archive.open("frames.bin", "w", force_zip64=True) as member:
            for frame in frames:
                member.write(frame)


def count_saved_rows(file: File) -> int:
    """The observations in the replay that saving to ``file`` would replace."""
    if isinstance(file, str | os.PathLike):
        with suppress(OSError, ValueError), read_archive(add_suffix(file, SUFFIX), SUFFIX, KIND) as (archive, _):
            return len(read_array(archive, "first.npy"))
    return 0


def load_replay(replay: SequenceReplay, file: File, spaces: dict[str, Any], codec: ObservationCodec) -> None:
    """Fill the empty ``replay`` from a file that was saved with the same ``spaces``."""
    with read_archive(file, SUFFIX, KIND) as (archive, header):
        for name, space in spaces.items():
            if header["spaces"][name] != space:
                raise ValueError(f"{file} was collected with another {name}: {header['spaces'][name]}, not {space}.")
        if "reward" in replay.extra_names and "reward.npy" not in archive.namelist():
            raise ValueError(f"{file} holds no rewards, because a goal-driven agent saved it. This one needs them.")
        columns = _read_columns(archive, header, replay)
        if (row_count := len(columns["first"])) > replay.capacity:
            raise ValueError(f"{file} holds {row_count} observations, more than buffer_size={replay.capacity}.")
        record = _get_record(header, codec)
        if header["frames"] * record.itemsize != archive.getinfo("frames.bin").file_size:
            raise zipfile.BadZipFile(f"frames.bin does not hold the {header['frames']} frames that are declared")
        references = np.concatenate([columns["frame"], columns["goal"]])
        if not np.array_equal(np.unique(references), np.arange(header["frames"])):
            raise zipfile.BadZipFile("frame.npy and goal.npy do not refer to exactly the frames in frames.bin")
        slots = []
        with archive.open("frames.bin") as member:
            for count in np.bincount(references).tolist():
                frame = _convert_frame(member.read(record.itemsize), record, header, codec)
                slots.append(replay.pool.acquire(frame, count))
    replay.restore(columns | {name: np.array(slots, int)[columns[name]] for name in ("frame", "goal")})


def _read_columns(archive: zipfile.ZipFile, header: dict[str, Any], replay: SequenceReplay) -> dict[str, np.ndarray]:
    files = {name: f"{name}.npy" for name in (*COLUMNS, *replay.extra_names)}
    if header["format_version"] < 5:
        del files["recorded"]
        if "pose" in files:  # Pixel-AI kept its poses in place of the actions
            files["pose"] = files.pop("action")
    columns = {name: read_array(archive, member) for name, member in files.items()}
    row_count = columns["first"].size
    for name, column in columns.items():
        shape, dtype = (row_count, *replay.columns[name].shape[1:]), replay.columns[name].dtype
        if column.shape != shape or column.dtype.kind != dtype.kind or not np.isfinite(column).all():
            raise zipfile.BadZipFile(f"{files[name]} must hold finite {dtype} values in the shape {shape}")
    if ((columns["previous"] < NO_ROW) | (columns["previous"] >= np.arange(row_count))).any():
        raise zipfile.BadZipFile("previous.npy refers to a row that is not an earlier one")
    return columns


def _get_record(header: dict[str, Any], codec: ObservationCodec) -> np.dtype:
    """The dtype of one frame in the file. Before version 5 that was one uint8 image or one float32 vector."""
    if header["format_version"] >= 5:
        with suppress(TypeError, ValueError):
            record = np.dtype([(key, dtype, tuple(shape)) for key, dtype, shape in header["layout"]])
            if record.names == tuple(codec.sensors) and record.itemsize and not record.hasobject:
                return record
        raise zipfile.BadZipFile(f"the layout {header['layout']} does not describe the keys {list(codec.sensors)}")
    ((key, sensor),) = codec.sensors.items()
    if isinstance(sensor, ImageSensor):
        return np.dtype([(key, "uint8", sensor.layout.shape)])
    return np.dtype([(key, "float32", sensor.shape)])


def _convert_frame(frame: bytes, record: np.dtype, header: dict[str, Any], codec: ObservationCodec) -> bytes:
    """A frame in the layout of ``codec``, which may have another ``image_size`` than the file's."""
    parts, values = [], np.frombuffer(frame, record)
    for key, sensor in codec.sensors.items():
        part = values[key]
        if isinstance(sensor, ImageSensor):
            if header["format_version"] < 5 and (sensor.layout.low, sensor.layout.span) != (0, 255):
                part = sensor.layout.from_levels(part)
            part = resize_arrays(part.astype(sensor.dtype, copy=False), (sensor.shape[1], sensor.shape[2]))
        if part.shape[1:] != sensor.shape or (part.dtype.kind == "f" and not np.isfinite(part).all()):
            raise zipfile.BadZipFile(f"a frame of '{key}' is not a finite array of shape {sensor.shape}")
        parts.append(part.astype(sensor.dtype, copy=False).tobytes())
    return b"".join(parts)
