"""The user's cache folder. Whatever it holds can be made again."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.atomic import writing
from napari_medgpu.version import __version__


def cache_folder() -> Path:
    return platformdirs.user_cache_path("napari-medgpu", appauthor=False)


def kept_arrays(name: str, sources: Iterable[Path], make: Callable[[], dict[str, Any]]) -> dict[str, np.ndarray]:
    """The arrays that `make` gives, which depend only on the files `sources`."""
    digest = hashlib.sha256(__version__.encode())
    for source in sources:
        digest.update(source.read_bytes())
    path = cache_folder() / "arrays" / f"{name}-{digest.hexdigest()[:24]}.npz"
    with suppress(Exception), path.open("rb") as file:  # a missing or damaged one fails in many ways
        return dict(np.load(file))
    arrays = make()
    with suppress(MedGPUError), writing(path) as stage, stage(path).open("wb") as target:
        np.savez(target, **arrays)
    return arrays
