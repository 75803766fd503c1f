"""Letting the window draw between one new layer and the next. napari takes a fifth of a second or so for each."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_PATIENCE = 0.08  # seconds of work, after which the window has its turn


@dataclass
class _Pace:
    draw: Callable[[], None]
    due: float


_paces: list[_Pace] = []


@contextmanager
def paced(draw: Callable[[], None]) -> Iterator[None]:
    """Within this, `let_window_draw` calls `draw`. Elsewhere, as in a script, it does nothing."""
    _paces.append(_Pace(draw, time.perf_counter() + _PATIENCE))
    try:
        yield
    finally:
        _paces.pop()


def is_paced() -> bool:
    """Whether a result is partly shown, so that whatever else would change the layers has to wait."""
    return bool(_paces)


def let_window_draw() -> None:
    if _paces and time.perf_counter() > (pace := _paces[-1]).due:
        pace.due = float("inf")  # in case an event's handler adds a layer
        pace.draw()
        pace.due = time.perf_counter() + _PATIENCE
