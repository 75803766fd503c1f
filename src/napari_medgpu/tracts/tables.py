"""What is measured of streamlines, as maps and as tidy tables in the form that the group test takes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_medgpu.core.result import Map, Record
from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.core.volume import Volume
from napari_medgpu.io.metadata.known_elsewhere import entities_of
from napari_medgpu.regions.table import UNKNOWN
from napari_medgpu.tracts.options import TRACKS
from napari_medgpu.tracts.visits.tallies import Connectome

if TYPE_CHECKING:
    from pandas import DataFrame

CONNECTOME = "connectome"
MATRIX = "matrix"


@dataclass(frozen=True)
class Owner:
    """What a table's rows are of, by which a group test tells subjects apart."""

    image: str
    subject: str | None

    @classmethod
    def of_image(cls, image: Volume) -> "Owner":
        return cls(image.name, image.known.entities.get("sub"))

    @classmethod
    def of_lines(cls, lines: Streamlines) -> "Owner":
        """Files that are all named tracks take on their folders' names, which may hold the IDs."""
        file = lines.origin
        name = f"{file.parent.name}_{lines.name}" if file and lines.name == TRACKS else lines.name
        subject = entities_of(file).get("sub") if file else None
        return cls(name, subject or (lines.grid.subject if lines.grid else None))

    @property
    def columns(self) -> dict[str, str]:
        return {"image": self.image, "subject": f"sub-{self.subject}" if self.subject else UNKNOWN}


def density_map(grid: Volume, counts: np.ndarray) -> Map:
    volume = grid.map_of(counts.astype(np.float32), "density").knowing(covered=np.broadcast_to(True, counts.shape))
    return Map(volume, "scalar", "The number of streamlines that pass through a voxel", threshold=0.5, primary=True)


def of_connectome(
    connectome: Connectome, atlas: Volume, owner: Owner, record: Record, summary: dict[str, Any]
) -> dict[str, "DataFrame"]:
    """A row for each pair of regions, and the same counts as a symmetric matrix. Adds to the summary and warnings."""
    import pandas

    counts, lengths = connectome.matrices()
    labels = connectome.labels
    names = np.array([atlas.known.label_names.get(label, str(label)) for label in labels.tolist()], object)
    texts = labels.astype(str).astype(object)
    first, second = np.triu_indices(len(labels))
    joined = counts[first, second]
    with np.errstate(invalid="ignore"):
        pairs = {
            "label": texts[first] + "_" + texts[second],
            "name": names[first] + " - " + names[second],
            "label_a": labels[first],
            "label_b": labels[second],
            "streamlines": joined,
            "share": joined / max(1, connectome.lines),
            "length_mm": lengths[first, second] / joined,
        }
    matrix = pandas.DataFrame(counts + np.triu(counts, 1).T, columns=texts)
    matrix.insert(0, "label", labels)
    matrix.insert(1, "name", names)
    summary |= {
        "regions": len(labels),
        "assigned": int(joined.sum()),
        "connections": int(np.count_nonzero(joined[first != second])),
    }
    missed = names[~(counts.any(axis=0) | counts.any(axis=1))]
    if len(missed) == len(names):
        record.warn(f"No streamline has both ends in regions of {atlas.name}. Check that they lie in one space.")
    elif len(missed):
        listed = ", ".join(missed[:5]) + ", ..." * (len(missed) > 5)
        record.warn(
            f"No streamline joins {len(missed):,} of the {len(names):,} regions of {atlas.name} to any: {listed}."
        )
    return {CONNECTOME: pandas.DataFrame(owner.columns | pairs), MATRIX: matrix}
