"""How much more memory this process can take."""

from pathlib import Path

import psutil

CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
CGROUP_LIMIT_FILES = ("memory.max", "memory/memory.limit_in_bytes")  # of versions 2 and 1


def get_available_memory() -> int:
    """The bytes left under the tightest of the machine's, the container's and the address space's limits."""
    process = psutil.Process()
    usage, available = process.memory_info(), [psutil.virtual_memory().available]
    for name in CGROUP_LIMIT_FILES:
        if (file := CGROUP_DIRECTORY / name).is_file() and (text := file.read_text().strip()).isdigit():
            available.append(int(text) - usage.rss)
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        available.append(limit - usage.vms)
    return max(0, min(available))


def require_memory(byte_count: float, purpose: str, remedy: str) -> None:
    """Raise a ``ValueError`` unless ``byte_count`` more bytes are available."""
    if byte_count > (available := get_available_memory()):
        raise ValueError(
            f"{purpose} needs up to {byte_count / 1e9:.1f} GB, and {available / 1e9:.1f} GB are available. {remedy}"
        )
