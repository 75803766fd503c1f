"""Public names that are imported when they are first used."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def on_first_use(package: str, **homes: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. `homes` gives each name's module; other public names are packages."""

    def find(name: str) -> Any:
        if name in homes:
            return getattr(import_module(f"napari_medgpu.{homes[name]}"), name)
        if name in names():
            return import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    def names() -> list[str]:
        return list(sys.modules[package].__all__)

    return find, names
