"""Keeping who was scanned out of names, messages and logs."""

import logging
import re
import threading
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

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
_lock = threading.RLock()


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
    joined, alone = "".join(words), {*words, *re.findall(r"\d+|[^\d ]+", " ".join(words))}
    return any(
        word in joined if len(word) >= _SHORTEST_INSIDE_A_WORD or not word.isascii() else word in alone
        for word in private
    )


def _words(text: str) -> list[str]:
    letters = unicodedata.normalize("NFKD", text.translate(_UNSTROKED))
    return re.findall(r"[^\W_]+", "".join(letter for letter in letters if not unicodedata.combining(letter)))


@contextmanager
def silenced() -> Iterator[None]:
    """Drop pydicom's warnings and log records, which quote paths and malformed values."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    log = logging.getLogger("pydicom")
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom")
        log.addFilter(drop)
        try:
            yield
        finally:
            log.removeFilter(drop)
