"""Splits a formula or a contrast into names, numbers and signs. Nothing that a user writes is run as code."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.cells import is_number

_MOST_LISTED = 24
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.])"


@dataclass(frozen=True)
class Token:
    kind: Literal["name", "number", "sign"]
    text: str


def tokenise(text: str, names: Collection[str], signs: Collection[str], what: str) -> list[Token]:
    """The longest known name wins, so one with spaces or signs in it needs no quoting; backticks always do.

    `what` begins any message.
    """
    bare = [name for name in sorted(names, key=len, reverse=True) if name and not is_number(name) and name not in signs]
    known = "|".join(re.escape(name) + (r"(?![\w.\[])" if name[-1].isalnum() else "") for name in bare) or "(?!)"
    sign = "|".join(map(re.escape, signs))
    call = r"C\(" if "C(" in signs else "(?!)"
    pattern = rf"`(?P<quoted>[^`]*)`|(?P<call>{call})|(?P<name>{known})|(?P<number>{_NUMBER})|(?P<sign>{sign})"
    tokens = []
    for found in re.finditer(rf"{pattern}|(?P<word>\w[\w.]*(\[[^]]*])?)|\S", text.replace("\N{MINUS SIGN}", "-")):
        kind = found.lastgroup
        if kind is None:
            allowed = " ".join(sign for sign in signs if len(sign) == 1)
            raise MedGPUError(f"{what} has {found[0]!r}, which means nothing here. Use only names and {allowed}")
        word = found[kind]
        if kind == "word" or (kind == "quoted" and word not in names):
            hint = "" if word.isascii() else " If letters there look wrong, save the table as CSV UTF-8 or .xlsx."
            raise MedGPUError(f"{what} has the unknown name {word!r}. Choose from {listed(names)}.{hint}")
        tokens.append(Token("number" if kind == "number" else "sign" if kind in ("sign", "call") else "name", word))
    if not tokens:
        raise MedGPUError(f"{what} is empty. Write it with {listed(names)}.")
    return tokens


def listed(names: Collection[str]) -> str:
    shown = [name for name in names if name]
    more = f" and {len(shown) - _MOST_LISTED} more" if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + more
