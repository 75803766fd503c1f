"""Keeping who was scanned out of names, messages and logs."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from napari_medgpu.core.volume import Volume
from napari_medgpu.io.names import stem

IDENTIFYING = (
    "PatientName",
    "PatientID",
    "OtherPatientNames",
    "OtherPatientIDs",
    "PatientBirthName",
    "PatientBirthDate",
    "AccessionNumber",
)
"""Fields whose text is looked for in other fields."""

_SPELLED_OUT = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "å": "aa", "ø": "oe", "æ": "ae"})
_UNSTROKED = str.maketrans("øłđ", "old")
_SHORTEST_INSIDE_A_WORD = 3
_IDENTIFYING_KEY = re.compile(r"(patients?(name|id|birthname|birthdate)|accessionnumber|001000[123]0|00080050)$")


def identifiers(values: Iterable[Any]) -> frozenset[str]:
    """The words of a patient's names and numbers, in each of the ways that people type them."""
    text = " ".join(map(str, values))
    with suppress(UnicodeError):  # some files hold UTF-8 without saying so
        text += " " + text.encode("latin-1").decode()
    text = unicodedata.normalize("NFC", text).casefold()
    words = _words(text) + _words(text.translate(_SPELLED_OUT))
    words += re.findall(r"[1-9]\d{3,}", text)
    return frozenset(word for word in words if len(word) > 1 or not word.isascii())


def reveals(text: str, private: frozenset[str]) -> bool:
    """Whether `text` holds one of the words. A short one, such as Li, counts only where it stands alone."""
    words = _words(re.sub("(?<=[a-z])(?=[A-Z])", " ", text).casefold())
    joined = "".join(words)
    alone = {*words, *re.findall(r"\d+|[^\d ]+", " ".join(words))}
    return any(
        word in joined if len(word) >= _SHORTEST_INSIDE_A_WORD or not word.isascii() else word in alone
        for word in private
    )


def _words(text: str) -> list[str]:
    letters = unicodedata.normalize("NFKD", text.translate(_UNSTROKED))
    return re.findall(r"[^\W_]+", "".join(letter for letter in letters if not unicodedata.combining(letter)))


def patient_in(fields: Mapping[str, Any]) -> list[Any]:
    """The values that identify the patient, under DICOM's keywords or tags as converters spell them."""
    return [value for key, value in fields.items() if _IDENTIFYING_KEY.search("".join(_words(key.casefold())))]


def unnamed(volume: Volume, path: Path, patient: Iterable[Any]) -> Volume:
    """An image of the file `path`, with no word of `patient` in its name or notes, and no folder in its notes."""
    private = identifiers(filter(None, patient))
    own = stem(path)
    kept = re.sub(r"[^\W_]+[\W_]*", lambda word: "" if reveals(word[0], private) else word[0], own)
    if reveals(own, private):
        kept = "image" if reveals(kept, private) else kept.strip(" ._-") or "image"

    def told(text: str) -> str:
        text = re.sub(rf"(?<!\S){re.escape(f'{path.parent}{os.sep}')}", "", text)
        return re.sub(rf"(?<!\w){re.escape(own)}(?![^\W_])", lambda _: kept, text)

    return replace(volume, name=told(volume.name), notes=tuple(map(told, volume.notes)))
