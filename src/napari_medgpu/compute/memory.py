"""The memory budget: how much working memory a job may take on its device."""

import os
import re

from napari_medgpu.errors import MedGPUError

_PREFIXES = "kmgt"
SHARED_PART = 16
"""One part in so many of a GPU job's budget is cut up for arrays of any size, and may stay taken by a few of them."""


def memory_limit() -> int | None:
    """`MEDGPU_MEMORY_LIMIT` in bytes, or None where it is not set."""
    setting = os.environ.get("MEDGPU_MEMORY_LIMIT", "").strip()
    if not setting:
        return None
    match = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?", setting.lower())
    if match is None or float(match[1]) == 0:
        raise MedGPUError(f"MEDGPU_MEMORY_LIMIT is {setting!r}; set it to a size such as 2GB or 512MiB, or unset it.")
    power = _PREFIXES.index(match[2]) + 1 if match[2] else 0
    return max(1, round(float(match[1]) * (1024 if match[3] else 1000) ** power))


def format_size(n_bytes: float) -> str:
    """A size such as `1.5 GB`."""
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if n_bytes < 999.5:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:.3g} PB"


def shortage(problem: str, *, is_gpu: bool) -> MedGPUError:
    """The error for too little memory, with the remedy that fits the cause."""
    remedy = "Close other programs or use a smaller image"
    if memory_limit():
        remedy = "Raise or unset MEDGPU_MEMORY_LIMIT"
    elif not is_gpu:
        remedy += ", or raise the memory limit of the job or container"
    if is_gpu:
        return MedGPUError(f"Too little GPU memory: {problem}. {remedy}, or choose the cpu device.")
    return MedGPUError(f"Too little memory: {problem}. {remedy}.")
