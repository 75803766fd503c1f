"""The record that alone makes a scan's outputs a result: it is written last, and says what they came from."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.names import files_of
from napari_medgpu.pipeline.bids import Name
from napari_medgpu.pipeline.plan import Job
from napari_medgpu.pipeline.revisions import OLD_DEFAULTS, as_recorded, is_outdated

RECORD_FORMAT = 1
"""The version of a record's layout (docs/formats.md)."""
SCRATCH = Path(".medgpu", "unfinished")

Source: TypeAlias = dict[str, Any]
"""An input file's `path`, `bytes`, `modified` and `changed` times and, once it has been read, `sha256`."""


def record_path(job: Job) -> Path:
    return place_of(job.output, job.name)


def has_record(output: Path, name: Name) -> bool:
    return os.path.exists(place_of(output, name))  # noqa: PTH110 - unlike Path.exists, it never raises


def place_of(output: Path, name: Name) -> Path:
    return output / name.folder / f"{name.prefix}_provenance.json"


def stamps(files: Sequence[Path]) -> list[Source]:
    return [
        {"path": str(file), "bytes": status.st_size, "modified": status.st_mtime_ns, "changed": status.st_ctime_ns}
        for file, status in zip(files, map(Path.stat, files), strict=True)
    ]


def with_digests(sources: Sequence[Source]) -> list[Source]:
    def digest(path: str) -> str:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return [source | {"sha256": digest(source["path"])} for source in sources]


def read_record(job: Job) -> dict[str, Any]:
    """The record that stands in the place of this job's, or an empty one if that is missing or damaged."""
    kinds = {"settings": list, "sources": list, "files": dict, "row": dict, "complete": bool}
    try:
        record = json.loads(record_path(job).read_bytes())
        if record["format"] > RECORD_FORMAT:
            raise MedGPUError(
                f"{record_path(job)} is in format {record['format']}, of a later napari-medgpu. "
                "Upgrade, or choose another output folder."
            )
        is_sound = record["format"] == RECORD_FORMAT and all(isinstance(record[key], kinds[key]) for key in kinds)
        is_sound = is_sound and all({"path", "sha256"} <= source.keys() for source in record["sources"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}
    return record if is_sound and record["sources"] else {}


def earlier_labels(output: Path) -> dict[str, str]:
    """The label that each scan without one of its own has been given in `output`, by its file."""
    labels = {}
    for path in output.glob("sub-*/sub-*_provenance.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            labels[json.loads(path.read_bytes())["scan"]] = path.parent.name.removeprefix("sub-")
    return labels


def is_result(record: Mapping[str, Any], job: Job, sources: Sequence[Source]) -> bool:
    """Whether the record is of this job and its files are whole. Sources are compared by digest if they have one."""
    if not record.get("complete") or record["settings"] != as_recorded(job.settings, record):
        return False
    if len(record["sources"]) != len(sources):
        return False
    for old, new in zip(record["sources"], sources, strict=True):
        if any(old.get(key) != new[key] for key in (["sha256"] if "sha256" in new else new)):
            return False
    try:
        return all((record_path(job).parent / name).stat().st_size == size for name, size in record["files"].items())
    except OSError:
        return False


def row_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """The summary's row for a result that was there already."""
    row = dict(record["row"])
    if is_outdated(record):
        row["warnings"] = f"{OLD_DEFAULTS} {row.get('warnings') or ''}".strip()
    return row


def check_owner(record: Mapping[str, Any], job: Job, sources: Sequence[Source]) -> None:
    """Refuse to replace the result of another scan, which was given the same name in an earlier batch."""
    own = len(files_of(job.scan)) or len(sources)  # the scan comes first, as a file, a pair or a folder
    if not record or [old["sha256"] for old in record["sources"][:own]] == [new["sha256"] for new in sources[:own]]:
        return
    other = Path(record["sources"][0]["path"])
    if other.exists() and not any(map(other.samefile, job.inputs)):
        raise MedGPUError(f"{record_path(job).parent} holds the result of {other}. Choose another output folder.")


@contextmanager
def scratch_for(job: Job) -> Iterator[Path]:
    """All of these lie in one folder, so that what a killed worker leaves is easily removed."""
    (job.output / SCRATCH).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=job.output / SCRATCH, ignore_cleanup_errors=True) as name:
        yield Path(name)


def commit(job: Job, files: Mapping[str, Path], record: Mapping[str, Any]) -> None:
    """Put the files in the place of the scan's earlier ones. Killed at any point, it leaves no complete record."""
    folder = record_path(job).parent
    earlier = read_record(job).get("files", {})
    stale = [name for name in earlier if name not in files and name == Path(name).name]
    for path in (folder / name for name in (*files, *stale)):
        if path.exists() and any(map(path.samefile, job.inputs)):
            raise MedGPUError(f"{path} is an input, and would be overwritten. Choose another output folder.")
    is_damaged = not earlier and has_record(job.output, job.name)  # so the files of this scan's names are its own
    ours = [folder / name for name in earlier if (folder / name).exists()]
    for path in (folder / name for name in files if name not in earlier and not is_damaged):
        if path.exists() and not any(map(path.samefile, ours)):
            raise MedGPUError(
                f"{path} is listed by no provenance file of this scan, and would be overwritten. "
                "Move it, or choose another output folder."
            )
    sizes = {name: file.stat().st_size for name, file in files.items()}
    write_record(job, {**record, "complete": False, "files": dict.fromkeys(stale, 0) | sizes})
    for name in stale:
        (folder / name).unlink(missing_ok=True)
    for name, file in files.items():
        file.replace(folder / name)
    write_record(job, {**record, "complete": True, "files": sizes})


def write_record(job: Job, record: Mapping[str, Any]) -> None:
    record_path(job).parent.mkdir(parents=True, exist_ok=True)
    with scratch_for(job) as scratch:
        file = scratch / "record.json"
        file.write_text(json.dumps({"format": RECORD_FORMAT, **record}, indent=2) + "\n", encoding="utf-8")
        file.replace(record_path(job))
