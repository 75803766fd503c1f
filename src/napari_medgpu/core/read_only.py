"""The mappings that a result is made of."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

Value = TypeVar("Value")


class ReadOnly(Mapping[str, Value]):
    """A mapping that cannot be changed, can be pickled, and lists its names when asked for a wrong one."""

    def __init__(self, items: Mapping[str, Value]) -> None:
        self._items = dict(items)

    def __getitem__(self, name: str) -> Value:
        if name not in self._items:
            raise KeyError(f"{name!r} is not among {', '.join(self._items) or 'none'}")
        return self._items[name]

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)
