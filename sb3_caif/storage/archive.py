"""Zip files that are replaced atomically, carry a format version, and hold no code."""

import glob
import io
import json
import math
import os
import pickle
import platform
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch as th

from sb3_caif.data.memory import require_memory

FORMAT_VERSION = 5
MAX_JSON_BYTES = 2**28
HEADER = "sb3_caif.json"
CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, json.JSONDecodeError)

File = str | os.PathLike | io.BufferedIOBase


@contextmanager
def write_archive(file: File, suffix: str, kind: str, header: dict[str, Any]) -> Iterator[zipfile.ZipFile]:
    """Open an archive for writing. A path without a suffix gets ``suffix``, as in Stable-Baselines3."""
    text = to_json({"kind": kind, "format_version": FORMAT_VERSION, **header})
    with ExitStack() as stack:
        stream = (
            stack.enter_context(replace_atomically(Path(file), suffix, kind))
            if isinstance(file, str | os.PathLike)
            else file
        )
        archive = stack.enter_context(zipfile.ZipFile(stream, "w"))
        archive.writestr(HEADER, text)
        yield archive


def _read_header(archive: zipfile.ZipFile) -> dict[str, Any]:
    return read_json(archive, HEADER) if HEADER in archive.namelist() else {}


def read_json(archive: zipfile.ZipFile, name: str) -> dict[str, Any]:
    """A member that holds a JSON object."""
    values = json.loads(archive.read(name)) if archive.getinfo(name).file_size <= MAX_JSON_BYTES else None
    if not isinstance(values, dict):
        raise zipfile.BadZipFile(f"{name} is not a JSON object of at most {MAX_JSON_BYTES} bytes")
    return values


def add_suffix(file: str | os.PathLike, suffix: str) -> Path:
    """The path that saving to ``file`` writes."""
    return Path(file) if Path(file).suffix else Path(file).with_suffix(suffix)


def to_json(values: dict[str, Any]) -> str:
    """Plain JSON, or a ``TypeError`` that shows the value that is not."""
    return json.dumps(values, indent=1, default=_to_builtin)


def _to_builtin(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"Only JSON values can be saved, and {value!r} is not one.")


@contextmanager
def replace_atomically(path: Path, suffix: str, kind: str) -> Iterator[io.BufferedIOBase]:
    """The old file stays whole until the new one is on the disk."""
    path = add_suffix(path, suffix).resolve()
    if zipfile.is_zipfile(path):
        with suppress(*CORRUPTION_ERRORS), zipfile.ZipFile(path) as old:
            if (old_kind := _read_header(old).get("kind", kind)) != kind:
                raise FileExistsError(f"{path} holds a saved {old_kind}. Choose another name for the {kind}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name}.{uuid.uuid5(uuid.NAMESPACE_DNS, platform.node()).hex[:8]}-"
    for orphan in path.parent.glob(f"{glob.escape(prefix)}[0-9]*-*.partial"):  # left by a save that was killed
        if not psutil.pid_exists(int(orphan.name.removeprefix(prefix).partition("-")[0])):
            orphan.unlink(missing_ok=True)
    partial = path.with_name(f"{prefix}{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as stream:
            if path.is_file():
                partial.chmod(path.stat().st_mode)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def read_archive(file: File, suffix: str, kind: str) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    """Open an archive of the given kind, and yield it with its header."""
    if isinstance(file, str | os.PathLike) and not Path(file).is_file() and Path(file).suffix != suffix:
        file = f"{os.fspath(file)}{suffix}"
    try:
        with zipfile.ZipFile(file) as archive:
            declared_bytes = sum(member.file_size for member in archive.infolist())
            require_memory(declared_bytes, f"Reading {file}", "Free some memory, unless the file is damaged.")
            header = _read_header(archive)
            if header.get("kind") != kind:
                found = f"a saved {header['kind']}" if "kind" in header else "not a file of sb3_caif"
                raise ValueError(f"Expected a saved {kind}, but {file} is {found}.")
            if header["format_version"] not in range(1, FORMAT_VERSION + 1):
                raise ValueError(
                    f"{file} has format version {header['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade sb3_caif."
                )
            yield archive, header
    except CORRUPTION_ERRORS as error:
        raise ValueError(f"{file} is truncated, damaged or not a saved {kind}: {error}") from error
    except pickle.UnpicklingError as error:
        raise ValueError(f"{file} holds something other than tensors, which is never loaded.") from error


def write_tensors(archive: zipfile.ZipFile, name: str, state: dict[str, Any]) -> None:
    """Add a state dict under the name that SB3's ``set_parameters`` looks for."""
    with archive.open(f"{name}.pth", "w", force_zip64=True) as member:
        th.save(state, member)


def read_tensors(archive: zipfile.ZipFile, name: str) -> dict[str, Any]:
    """Read a state dict onto the CPU, after the zip's checksum has passed."""
    try:
        state = th.load(io.BytesIO(archive.read(f"{name}.pth")), map_location="cpu", weights_only=True)
    except RuntimeError as error:
        raise zipfile.BadZipFile(f"{name}.pth: {error}") from error
    if not isinstance(state, dict):
        raise zipfile.BadZipFile(f"{name}.pth is not a state dict")
    for key, tensor in state.items():
        if isinstance(tensor, th.Tensor) and tensor.nbytes > tensor.untyped_storage().nbytes():
            raise zipfile.BadZipFile(f"{key} declares the shape {tuple(tensor.shape)}, which is more than it holds")
    return state


def read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Read an ``.npy`` member, once its header agrees with its size."""
    with archive.open(name) as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        if not dtype.hasobject and member.tell() + math.prod(shape) * dtype.itemsize != archive.getinfo(name).file_size:
            raise zipfile.BadZipFile(f"{name} declares the shape {shape}, which disagrees with its size")
        member.seek(0)
        return np.load(member)
