"""The private fields in which Siemens describes a mosaic."""

import warnings
from typing import Any

import numpy as np
import pydicom

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # the package calls its readers experimental; only the CSA parser is used
    from nibabel.nicom import csareader


def mosaic_layout(dataset: pydicom.Dataset) -> tuple[int, np.ndarray | None, list[float] | None]:
    """The number of slices or 0, the LPS direction from each to the next, and their times in seconds."""
    header = _private(dataset, 0x0029, "SIEMENS CSA HEADER", 0x10)
    fields = csareader.read(header)["tags"] if header else {}

    def listed(name: str) -> list[float]:
        return [float(item) for item in fields.get(name, {}).get("items", ()) if item != ""]

    counts = listed("NumberOfImagesInMosaic") or private_numbers(dataset, 0x0019, "SIEMENS MR HEADER", 0x0A, "<u2")
    times = listed("MosaicRefAcqTimes") or private_numbers(dataset, 0x0019, "SIEMENS MR HEADER", 0x29, "<f8")
    count = int(counts[0]) if counts else 0
    normal = listed("SliceNormalVector")
    return (
        count,
        np.array(normal) if len(normal) == 3 else None,
        [time / 1000 for time in times] if len(times) == count else None,
    )


def private_numbers(dataset: pydicom.Dataset, group: int, creator: str, element: int, dtype: str) -> list[float]:
    """A private field's numbers. They are bytes of `dtype` where a file does not state their type."""
    value = _private(dataset, group, creator, element)
    if value is None:
        return []
    return (np.frombuffer(value, dtype) if isinstance(value, bytes) else np.ravel(value)).astype(float).tolist()


def _private(dataset: pydicom.Dataset, group: int, creator: str, element: int) -> Any:
    for block in range(0x10, 0x20):
        tag = group << 16 | block << 8 | element
        if tag in dataset and (owner := dataset.get(group << 16 | block)) is not None and owner.value == creator:
            return dataset[tag].value
    return None
