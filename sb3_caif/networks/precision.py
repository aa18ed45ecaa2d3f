"""Which device the networks run on, and which floating-point type their matrix products use."""

import torch as th


def choose_device(device: th.device | str) -> th.device:
    """``"auto"`` is the CPU, because the CUDA path has not yet been run on a GPU."""
    chosen = th.device("cpu" if device == "auto" else device)
    if chosen.type == "cuda" and not th.cuda.is_available():
        raise ValueError(f"device='{device}' was asked for, but PyTorch finds no CUDA device.")
    return chosen


def _cpu_has_bfloat16() -> bool:
    capabilities = th.cpu.get_capabilities()
    return th.backends.mkldnn.is_available() and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def uses_bfloat16(precision: str, device: th.device) -> bool:
    """``"auto"`` takes bfloat16 only on a CPU with instructions for it; emulated, it is slower than float32."""
    return precision == "bfloat16" or (precision == "auto" and device.type == "cpu" and _cpu_has_bfloat16())


def use_mixed_precision(precision: str, device: th.device) -> th.autocast:
    """A context for forward passes. Weights, optimiser state and losses stay in float32."""
    # Graph capture does not support autocast's cache of converted weights.
    return th.autocast(device.type, th.bfloat16, uses_bfloat16(precision, device), cache_enabled=device.type == "cpu")


def get_compute_dtype(device: th.device) -> th.dtype:
    """The type that matrix products use in the current context."""
    return th.get_autocast_dtype(device.type) if th.is_autocast_enabled(device.type) else th.float32
