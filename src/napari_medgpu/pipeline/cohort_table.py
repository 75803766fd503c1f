"""One table for the cohort, joined from the table that a step has written for each scan."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.atomic import writing
from napari_medgpu.pipeline.bids import Name
from napari_medgpu.pipeline.steps import Step

_SCAN = "scan"


def cohort_tables(output: Path, chain: Sequence[Step]) -> list[str]:
    """The tables that the chain gives a cohort. Refuses to replace a file that no batch wrote."""
    tables = [table for step in chain if (table := step.declaration.cohort_table)]
    for table in tables:
        if tables.count(table) > 1:
            raise MedGPUError(f"Two steps would write {table}.tsv. Give each a batch and a folder of its own.")
        if (path := output / f"{table}.tsv").exists() and not _is_joined(path):
            raise MedGPUError(f"{output} has a {path.name} that no batch wrote. Choose another folder for the results.")
    return tables


def write_cohort_table(output: Path, table: str, scans: Iterable[Name]) -> None:
    """The rows of these scans, each under the scan's name and subject. Cells are copied as text, a scan at a time."""
    path = output / f"{table}.tsv"
    with writing(path) as stage, stage(path).open("w", encoding="utf-8", newline="") as file:
        joined = None
        for name in scans:
            own = output / name.folder / f"{name.of_maps([table])[table]}.tsv"
            with own.open(encoding="utf-8", newline="") as source:
                rows = csv.DictReader(source, delimiter="\t")
                if joined is None:
                    columns = dict.fromkeys([_SCAN, "subject", *(rows.fieldnames or ())])
                    joined = csv.DictWriter(file, columns, "n/a", "ignore", delimiter="\t", lineterminator="\n")
                    joined.writeheader()
                joined.writerows(row | {_SCAN: name.prefix, "subject": name.subject} for row in rows)


def _is_joined(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.readline(100).startswith(f"{_SCAN}\tsubject\t".encode())
    except OSError:
        return False
