"""Faults that a user can correct, and the checks of options that raise them."""

import math
from collections.abc import Iterable
from numbers import Integral, Real


class MedGPUError(Exception):
    """A fault that the user can correct. Its message is one line naming the input, the cause and the remedy."""


class MedGPUWarning(UserWarning):
    """Something to know about a file, or about the output of a filter. Analyses keep theirs in `Result.warnings`."""


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Refuse a value that is not one of `choices`."""
    choices = tuple(choices)
    if not isinstance(value, str | Integral | None) or value not in choices:
        raise MedGPUError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_count(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """Return `value` as an int, or refuse it if it is no whole number in the range."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        count = int(value)
        if count >= least and (most is None or count <= most):
            return count
    wanted = f"of at least {least}" if most is None else f"from {least} to {most:,}"
    raise MedGPUError(f"{name} must be a whole number {wanted}, not {value!r}.")


def check_amount(name: str, value: object, *, zero: bool = True) -> float:
    """Return `value` as a float, or refuse it if it is negative, not finite, or zero where that is not allowed."""
    if isinstance(value, Real) and not isinstance(value, bool):
        amount = float(value)
        if math.isfinite(amount) and (amount > 0 or (zero and amount == 0)):
            return amount
    raise MedGPUError(f"{name} must be a number {'of at least' if zero else 'above'} 0, not {value!r}.")
