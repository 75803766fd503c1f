"""Generated code in the user's cache folder, under names made from its content."""

import hashlib
import os
import shutil
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import ModuleType

from napari_medgpu.compute import announce
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.atomic import writing
from napari_medgpu.io.cache import cache_folder

COMPILING = "Compiling the model. Later fits take it from the cache."

_HELPERS = (
    "dmri.solvers.cpu_maths",
    "compute.jit",
    "compute.random_cpu",
    "compute.numba_internals.linking",
    "compute.numba_internals.traced",
    "compute.numba_internals.stack",
)
_WRITABLE_BY_OTHERS = 0o022
_importing = threading.Lock()


def folder() -> Path:
    return cache_folder() / "dmri"


def is_private() -> bool:
    """Make the folder for this account alone, and say whether that could be done. What it holds is run as code."""
    try:
        for path in (folder().parent, folder()):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.name != "posix":
                continue
            if {path.lstat().st_uid, path.stat().st_uid} != {os.geteuid()}:
                return False
            if path.stat().st_mode & _WRITABLE_BY_OTHERS:
                path.chmod(0o700)
                if path == folder():  # others may have left files in it
                    shutil.rmtree(path)
                    path.mkdir(mode=0o700)
    except OSError:
        return False
    return True


def digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:24]


@cache
def source_of(module: str) -> str:
    """The text of a module, such as "dmri.models.layout", which is not imported."""
    return Path(__file__).parents[2].joinpath(*module.split(".")).with_suffix(".py").read_text(encoding="utf-8")


def keep(path: Path, text: str) -> bool:
    """Make `path` hold `text`, and say whether that could be done. Without a cache, things are only slower."""
    if not is_private():
        return False
    with suppress(OSError):
        if path.read_bytes() == text.encode():
            return True  # writing it again would change its time, and Numba would discard what it compiled
    try:
        with writing(path) as stage:
            stage(path).write_bytes(text.encode())
    except MedGPUError:
        return False
    return True


def _module_name(text: str) -> str:
    return f"medgpu_generated_{digest(text)}"


def import_text(text: str) -> ModuleType:
    """Python source as a module. It has a `__file__` if the cache could hold it."""
    name = _module_name(text)
    with _importing:
        if name not in sys.modules:
            module = ModuleType(name)
            path = folder() / f"{name}.py"
            if not os.path.exists(path):  # noqa: PTH110 - unlike Path.exists, it never raises
                announce(COMPILING)
            if keep(path, text):
                module.__file__ = str(path)
            sys.modules[name] = module  # Numba finds a cached function's globals by its module's name
            try:
                exec(compile(text, path, "exec"), module.__dict__)
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


def import_texts(texts: Sequence[str]) -> None:
    """Compile modules of kernels, or take them from the cache. Another core sees to all but the last."""
    from napari_medgpu.compute.later_kernels import LaterKernels

    *others, last = texts
    later = LaterKernels(_module_name(others[0]), partial(_import_all, others)) if others else None
    import_text(last)
    if later:
        later.module()


def _import_all(texts: Sequence[str]) -> ModuleType:
    return [import_text(text) for text in texts][-1]


def cpu_source(module: str, model: str = "") -> str:
    """A module of Numba kernels, with a model's code before it.

    Numba notices changes only in a kernel's own file, so the copy's name also depends on the helpers that it calls.
    """
    helpers = digest(*map(source_of, _HELPERS))
    return f"# helpers: {helpers}\n{model}\n\n{source_of(f'dmri.solvers.{module}')}"
