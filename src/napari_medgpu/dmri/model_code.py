"""A model as generated code, which is kept on disk so that only its first use needs SymPy."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib import import_module

import numpy as np

from napari_medgpu.dmri import code_cache

_GENERATOR = ("codegen", "model", "model_code", "primitives")


@dataclass(frozen=True, eq=False)
class ModelCode:
    """The names and bounds of a model's parameters, and the source texts that `codegen` describes."""

    names: list[str]
    lower: list[float]
    upper: list[float]
    cuda: str
    numba: str
    table: str

    def tabulate(self, b: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """What the model needs of each measurement, as (columns, measurements). `b` is in ms/um^2."""
        return code_cache.import_text(self.table).tabulate(b, *vectors.T).astype(np.float32)


@cache
def code_for(module: str, **constants: float) -> ModelCode:
    """The code of the model that `build(**constants)` returns in this package's `module`."""
    key = code_cache.digest(repr(constants), *map(code_cache.source_of, (module, *_GENERATOR)))
    path = code_cache.folder() / f"{module}_{key}.json"
    with suppress(OSError, ValueError, TypeError):  # absent or damaged
        return ModelCode(**json.loads(path.read_bytes()))
    model = import_module(f"{__package__}.{module}").build(**constants)
    code = import_module(f"{__package__}.codegen").generate(model)
    code_cache.keep(path, json.dumps(asdict(code)))
    return code
