"""The weights of a contrast that is written out, such as "(mild + severe) / 2 - controls"."""

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.stats.designs.model import Model
from napari_medgpu.stats.designs.tokens import Token, tokenise

_SIGNS = ("+", "-", "*", "/", "(", ")", ":", ">", "<")
_END = Token("sign", "")
_DEEPEST = 50


def weights_of(text: str, model: Model) -> tuple[np.ndarray, bool]:
    """The rows of weights, and whether they make an F test."""
    what = f"The contrast {text!r}"
    tokens = tokenise(text, model.names, _SIGNS, what)
    names = tokens[::2]
    joints = tokens[1::2]
    if all(name.kind == "name" for name in names) and joints == [Token("sign", ":")] * (len(names) - 1):
        return model.weights([name.text for name in names])
    with np.errstate(all="ignore"):
        return _Parser(tokens, model, what).contrast()[None] + 0.0, False


class _Parser:
    """Recursive descent. Each value is a number (no axes) or a vector of weights, and must stay linear in the names."""

    def __init__(self, tokens: list[Token], model: Model, what: str) -> None:
        self._left = [_END, *reversed(tokens)]
        self._model = model
        self._what = what

    def contrast(self) -> np.ndarray:
        value = self._sum(0)
        if sign := self._take(">", "<"):
            other = self._sum(0)
            if value.ndim != other.ndim and (other if value.ndim else value) != 0:
                raise self._fault("compares with a number other than 0")
            value = value - other if sign == ">" else other - value
        if len(self._left) > 1:
            raise self._fault(f"has {self._left[-1].text!r} where a sign or the end should be")
        if value.ndim == 0:
            raise self._fault("names nothing in the design")
        if not np.isfinite(value).all():
            raise self._fault("has a weight that is not finite")
        return value

    def _sum(self, depth: int) -> np.ndarray:
        value = self._product(depth)
        while sign := self._take("+", "-"):
            other = self._product(depth)
            if other.ndim != value.ndim:
                raise self._fault("adds a number to a name")
            value = value + other if sign == "+" else value - other
        return value

    def _product(self, depth: int) -> np.ndarray:
        value = self._operand(depth)
        while sign := self._take("*", "/"):
            other = self._operand(depth)
            if other.ndim and (value.ndim or sign == "/"):
                raise self._fault("multiplies or divides by a name (an interaction is written a:b)")
            value = value * other if sign == "*" else value / other
        return value

    def _operand(self, depth: int) -> np.ndarray:
        if depth > _DEEPEST:
            raise self._fault("is nested too deeply")
        if sign := self._take("+", "-"):
            return self._operand(depth + 1) * (1 if sign == "+" else -1)
        if self._take("("):
            value = self._sum(depth + 1)
            if not self._take(")"):
                raise self._fault("lacks a ')'")
            return value
        if self._left[-1].kind == "number":
            return np.array(float(self._left.pop().text))
        parts = [self._name()]
        while self._take(":"):
            parts.append(self._name())
        rows, is_f = self._model.weights(parts)
        if is_f:
            raise self._fault(f"computes with {':'.join(parts)}, which is an F test and must stand alone")
        return rows[0]

    def _name(self) -> str:
        if self._left[-1].kind != "name":
            raise self._fault(
                "lacks a name" + (f" before {self._left[-1].text!r}" if self._left[1:] else " at its end")
            )
        return self._left.pop().text

    def _take(self, *signs: str) -> str:
        return self._left.pop().text if self._left[-1].kind == "sign" and self._left[-1].text in signs else ""

    def _fault(self, cause: str) -> MedGPUError:
        return MedGPUError(f"{self._what} {cause}. Write a weighted sum of names, such as {self._model.choices[0]}.")
