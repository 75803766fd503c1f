"""The scans that a batch's inputs stand for, each with a name of its own."""

import glob
import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import stem
from napari_medgpu.io.dicom import is_dicom, scans_under
from napari_medgpu.io.metadata.known_elsewhere import entities_of
from napari_medgpu.io.names import halves, image_suffix
from napari_medgpu.io.tables.text import as_path, read_text
from napari_medgpu.pipeline.bids import Name, label

_LISTS = (".txt", ".lst", ".list")
_MASK = re.compile(r"masks?(?![a-z])|_dseg$|_probseg$", re.IGNORECASE)
_LONGEST_LABEL = 60


@dataclass(frozen=True, slots=True)
class Scan:
    """Kept small, since a cohort may have 100,000."""

    file: str
    subject: str = ""
    """The label of one whose name has none."""
    fault: str = ""
    """Why it cannot be run, where that is plain already."""

    @property
    def name(self) -> Name:
        return Name.of(Path(self.file), self.subject)


def find_scans(
    inputs: Sequence[str],
    output: Path,
    *,
    suffix: str,
    pattern: str | None = None,
    earlier: Callable[[], Mapping[str, str]] = dict,
) -> list[Scan]:
    """The scans in files, folders, BIDS datasets, wildcards and text files that list those.

    From a folder come those whose names fit `pattern` or, in a dataset, end in `suffix`. `earlier` gives the labels
    that files have from other batches.
    """
    faults: dict[str, str] = {}
    stand_ins: dict[str, str] = {}
    for given in inputs:
        for path in _named(given):
            if not os.path.isdir(path):  # noqa: PTH112 - unlike Path.is_dir, it never raises
                faults[str(halves(Path(path))[0])] = ""  # a wildcard finds both halves of a pair
                continue
            if Path(path).resolve() == output.resolve():
                raise MedGPUError(f"{output} is an input. Choose another folder for the results.")
            found = dict(_within(Path(path), output.resolve(), suffix, pattern))
            if not found:
                series = _dicom_scans(Path(path), pattern)
                found = dict.fromkeys(series, "")
                stand_ins |= series
            faults |= found if found or is_dicom(Path(path)) else {path: ""}
    present = (path for path, fault in faults.items() if not fault and _is_scan(path))
    if next(present, None) is None:
        if gone := next((path for path in faults if not os.path.exists(path)), None):  # noqa: PTH110
            raise MedGPUError(
                f"No scan was found in {inputs[0]}: {gone} does not exist. Check the name and the folder."
            )
        wanted = f" (in a dataset, those named {pattern or f'*_{suffix}'})" if pattern or suffix else ""
        raise MedGPUError(f"No scan was found in {inputs[0]}{wanted}. Check the name, or choose others with --scans.")
    return _named_apart(faults, stand_ins, earlier)


def _named(given: str) -> Iterator[str]:
    path = as_path(given)
    names = [str(path)]
    if path.suffix.lower() in _LISTS:
        lines = (line.strip().strip('"') for line in read_text(path).splitlines())
        names = [str(path.parent / as_path(line)) for line in lines if line and not line.startswith("#")]
    for name in names:
        is_pattern = "*" in name and not os.path.lexists(name)
        found = sorted(glob.glob(name, recursive=True)) if is_pattern else []  # noqa: PTH207
        yield from map(os.path.abspath, found or [name])


def _within(folder: Path, output: Path, suffix: str, pattern: str | None) -> Iterator[tuple[str, str]]:
    """Each scan, and each subject that has none, with its fault."""
    subjects = sorted(entry.path for entry in _entries(folder) if entry.name.startswith("sub-") and entry.is_dir())
    is_bids = bool(subjects) or "sub" in entities_of(folder / "scan")

    def is_wanted(image: Path) -> bool:
        if pattern is not None:
            return fnmatchcase(image.name, pattern) or fnmatchcase(stem(image), pattern)
        if is_bids and suffix:
            return f"_{stem(image)}".endswith(f"_{suffix}")
        return not _MASK.search(stem(image)) and image.parent.name != "fmap"

    for top in subjects or [str(folder)]:
        images = [(str(image), "") for image in _images(Path(top), output) if is_wanted(image)]
        yield from images
        if subjects and not images and pattern is None:
            yield top, f"{top} has no {f'*_{suffix} ' * bool(suffix)}scan that can be read."


def _dicom_scans(folder: Path, pattern: str | None) -> dict[str, str]:
    """The folder or file that opens each DICOM scan, and the path that it is named after.

    A scan that shares its folder is named after that and its series, as the name of one slice says nothing.
    """
    return {
        str(path): str(path if path.is_dir() else path.with_name(f"{path.parent.name} {name}".replace(".", " ")))
        for path, name in scans_under(folder).items()
        if pattern is None or any(fnmatchcase(text, pattern) for text in (name, path.name))
    }


def _images(folder: Path, output: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) == output or real in above:  # a link may lead in a circle
        return
    for entry in sorted(_entries(folder), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _images(Path(entry.path), output, (*above, real))
        elif image_suffix(Path(entry.name)):
            yield halves(Path(entry.path))[0]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith(".")]
    except OSError:
        return []


def _is_scan(path: str) -> bool:
    return os.path.isfile(path) or (os.path.isdir(path) and is_dicom(Path(path)))  # noqa: PTH112, PTH113


def _named_apart(
    faults: dict[str, str], stand_ins: Mapping[str, str], earlier: Callable[[], Mapping[str, str]]
) -> list[Scan]:
    """Two scans never share their outputs, even where the letter case is not told apart."""
    nameless = [file for file, fault in faults.items() if not fault and "sub" not in entities_of(Path(file))]
    labels = _labels(nameless, stand_ins, earlier()) if nameless else {}
    scans = []
    owners = dict[str, str]()
    for file, fault in faults.items():
        scan = Scan(file, labels.get(file, label(Path(file).name)), fault)
        owner = owners.setdefault(str(scan.name.folder / scan.name.prefix).casefold(), file)
        if owner != file and not fault:
            scan = Scan(file, scan.subject, f"Its outputs would have the names of those of {owner}. Rename one.")
        scans.append(scan)
    return scans


def _labels(files: list[str], stand_ins: Mapping[str, str], earlier: Mapping[str, str]) -> dict[str, str]:
    """From the files' names or, if those repeat, from the parts of their paths that differ.

    A file keeps its earlier label, or a cohort that grows would have two results of it.
    """
    paths = {file: Path(stand_ins.get(file, file)) for file in files}
    names = [label(stem(paths[file])) for file in files]
    if len(set(names)) < len(names):

        def parts_of(file: str) -> list[str]:
            return [*paths[file].parent.parts, stem(paths[file])]

        counts = Counter(part for file in files for part in set(parts_of(file)))
        own = ([part for part in parts_of(file) if counts[part] < len(files)] for file in files)
        names = [label("_".join(parts)) or name for parts, name in zip(own, names, strict=True)]
    labels = {file: earlier.get(file) or _without_accents(name) for file, name in zip(files, names, strict=True)}
    uses = Counter(name.casefold() for name in labels.values())
    for file, name in labels.items():
        if file not in earlier and not (
            uses[name.casefold()] == 1 and name.isascii() and 0 < len(name) <= _LONGEST_LABEL
        ):
            start = name.encode("ascii", "ignore").decode()[:_LONGEST_LABEL]
            labels[file] = start + hashlib.sha256(os.fsencode(file)).hexdigest()[:8]
    return labels


def _without_accents(name: str) -> str:
    """BIDS allows only the 26 letters and the digits."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name)))
