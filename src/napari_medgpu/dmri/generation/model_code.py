"""A model as generated code, which is kept on disk so that only its first use has to derive it."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_medgpu.compute import announce
from napari_medgpu.dmri.generation import code_cache
from napari_medgpu.dmri.models.layout import Layout

if TYPE_CHECKING:
    from napari_medgpu.dmri.models.model import Model

_GENERATOR = (
    *(f"dmri.generation.{name}" for name in ("codegen", "model_code", "printers", "program")),
    *(f"dmri.models.{name}" for name in ("expressions", "layout", "model", "primitives", "priors", "special")),
)
_SHARED_EQUATIONS = ("bingham", "compartments", "tensor_model", "vocabulary")


@dataclass(frozen=True, eq=False)
class ModelCode:
    """A model's layout, and the source texts that `codegen` describes."""

    layout: Layout
    operations: int
    """About how many the signal of one measurement takes."""
    cuda: str
    numba: str
    arrays: str

    @property
    def on_arrays(self) -> ModuleType:
        """Functions that take NumPy or CuPy and then lists of arrays, and return such a list."""
        return code_cache.import_text(self.arrays)

    def tabulate(self, known: Mapping[str, np.ndarray]) -> np.ndarray:
        """What the model needs of each measurement, as (columns, measurements) in float64."""
        with np.errstate(all="ignore"):  # both sides of a branch are computed
            return np.stack(self.on_arrays.tabulate(np, [known.get(name) for name in self.layout.columns]))


def special(xp: ModuleType) -> ModuleType:
    return import_module("scipy.special" if xp is np else "cupyx.scipy.special")


@cache
def code_for(module: str, **options: Any) -> ModelCode:
    """The code of what `build(**options)` returns in a module of `dmri.models`. If kept, it needs no SymPy."""
    key = [repr(options), *(code_cache.source_of(f"dmri.models.{name}") for name in (module, *_SHARED_EQUATIONS))]
    return _kept(key, lambda: import_module(f"napari_medgpu.dmri.models.{module}").build(**options))


def code_of(model: "Model") -> ModelCode:
    """The code of a user's model, as it stands now."""
    return _kept([import_module("sympy").srepr(part) for part in model._finished()], lambda: model)


def _kept(key: list[str], build: Callable[[], "Model"]) -> ModelCode:
    path = code_cache.folder() / f"model_{code_cache.digest(*key, *map(code_cache.source_of, _GENERATOR))}.json"
    with suppress(OSError, ValueError, TypeError, KeyError):  # absent or damaged
        if code_cache.is_private():
            return _from_json(path.read_bytes())
    announce(code_cache.COMPILING)
    text = json.dumps(asdict(import_module(f"{__package__}.codegen").generate(*build()._finished())))
    code_cache.keep(path, text)
    return _from_json(text)


def _from_json(text: str | bytes) -> ModelCode:
    fields = json.loads(text)
    return ModelCode(**fields | {"layout": Layout.from_json(fields["layout"])})
