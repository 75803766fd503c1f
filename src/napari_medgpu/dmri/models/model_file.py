"""A user's model in a Python file."""

import traceback
from pathlib import Path

from napari_medgpu.dmri.models.model import Model
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.text import read_text

_REMEDIES = {
    **dict.fromkeys(("convert expression to", "ufunc"), "Take functions from sympy, not from numpy or math."),
    "truth value": "Use sympy's Max, Min and Piecewise for max, min and if, and require one inequality at a time.",
    "for ^": "Write a power with **.",
}


def load_model(path: Path) -> Model:
    """Run the file, and return its one model or the one that it calls `model`. A mistake is given with its line."""
    source = read_text(path)
    names = {"__name__": path.stem, "__file__": str(path)}
    try:
        exec(compile(source, path, "exec"), names)
    except (Exception, SystemExit) as error:
        raise MedGPUError(_described(error, path)) from error
    models = {value for value in names.values() if isinstance(value, Model)}
    chosen = models.pop() if len(models) == 1 else names.get("model")
    if not isinstance(chosen, Model):
        raise MedGPUError(f"{path} defines {len(models) or 'no'} models. Give it one: model = mg.dmri.Model(...).")
    try:
        chosen._finished()
    except MedGPUError as error:
        raise MedGPUError(f"{path}: {error}") from None
    return chosen


def _described(error: BaseException, path: Path) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    cause = " ".join(str(error).split())
    if isinstance(error, SyntaxError) and not lines:
        lines = [error.lineno]
        cause = error.msg
    if not isinstance(error, MedGPUError):
        remedy = next((text for sign, text in _REMEDIES.items() if sign in cause), "Correct that line.")
        cause = f"{type(error).__name__}: {cause.rstrip('.')}. {remedy}"
    return f"Line {lines[-1] if lines else 1} of {path}: {cause}"
