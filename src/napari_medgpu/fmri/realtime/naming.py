"""Which number in a file's name counts the volumes."""

import re

from napari_medgpu.errors import MedGPUError

_DIGITS = re.compile(r"\d+")
_LABEL = re.compile(r"(?<![a-z])(e|echo|run|sub|ses|acq|series)[-_]?$", re.IGNORECASE)
_SPM = re.compile(r"(.*-\d{4}-)(\d{5})-\d{6}(-\d\d)?")  # series, acquisition, instance and echo
_LONGEST = 18


def series_and_number(stem: str) -> tuple[str, int] | None:
    """The name with # in place of its counter, and that number. It is the last that no word like `run` explains."""
    if spm := _SPM.fullmatch(stem):
        return f"{spm[1]}#{spm[3] or ''}", int(spm[2])
    numbers = [found for found in _DIGITS.finditer(stem) if len(found[0]) <= _LONGEST]
    if not numbers:
        return None
    counter = ([found for found in numbers if not _LABEL.search(stem[: found.start()])] or numbers)[-1]
    return f"{stem[: counter.start()]}#{stem[counter.end() :]}", int(counter[0])


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """For names such as ``vol_#_*.nii``: * is any text, ? any character, and # the counter, which is group 1."""
    if not isinstance(pattern, str) or not pattern or pattern.count("#") > 1 or pattern.count("*") > 4:
        raise MedGPUError(f"The pattern must be like 'vol_#_*.nii', with at most one # and four *, not {pattern!r}.")
    marks = {"*": ".*", "?": ".", "#": rf"(?<!\d)(\d{{1,{_LONGEST}}})(?!\d)"}
    return re.compile("".join(marks.get(letter) or re.escape(letter) for letter in pattern), re.IGNORECASE)
