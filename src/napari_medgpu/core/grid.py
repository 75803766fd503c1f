"""A grid of voxels without its values, and the space that it lies in."""

import itertools
from dataclasses import dataclass

import numpy as np

from napari_medgpu.core.volume import Header, Volume

_OWN_SPACES = {"acpc", "anat", "boldref", "dwi", "fsnative", "func", "individual", "native", "orig", "scanner"}
_OWN_SPACES |= {"run", "session", "subject", "t1", "t1w", "t2w"}
_SAME_MM = 0.01
_LEAST_OVERLAP = 0.4
_SAMPLES_PER_AXIS = 9


@dataclass(frozen=True, eq=False)
class Grid:
    """What a transform keeps of each of its two images."""

    shape: tuple[int, ...]
    """In an array's order: (z, y, x) or (y, x)."""
    affine: np.ndarray
    space: str | None = None
    """BIDS's label, such as "MNI152NLin2009aSym"."""
    subject: str | None = None
    """The `Known.identity` of the person whose anatomy the space is."""
    code: int = 2
    """NIfTI's code of the space."""
    placed: bool = True
    """False for a plain array's."""

    @classmethod
    def of(cls, image: "Volume | Grid") -> "Grid":
        if isinstance(image, Grid):
            return image
        known = image.known
        subject = None if known.steps("registered") else known.identity("sub")  # it may lie on another's anatomy
        code = image.header.sform_code or image.header.qform_code
        return cls(image.grid_shape, image.affine, known.space, subject, code, image.placed)

    @property
    def shape_3d(self) -> tuple[int, ...]:
        return (1, *self.shape)[-3:]

    def blank(self, name: str) -> Volume:
        """An image on this grid that takes no memory."""
        nothing = np.broadcast_to(False, self.shape)
        volume = Volume(nothing, self.affine, name=name, placed=self.placed, header=Header(self.code))
        return volume.knowing(entities={"space": self.space}) if self.space else volume

    def has_voxels_of(self, other: "Grid") -> bool:
        """Whether the two have the same voxels, stored in any order."""
        if sorted(self.shape_3d) != sorted(other.shape_3d):
            return False
        distances = np.linalg.norm(self.lattice(2)[:, None] - other.lattice(2), axis=-1)
        return bool(distances.min(axis=1).max() < _SAME_MM)

    def lattice(self, per_axis: int) -> np.ndarray:
        """Points in RAS mm, (n, 3), spread evenly from the first voxel's centre to the last one's."""
        axes = [np.linspace(0, length - 1, per_axis) for length in self.shape_3d[::-1]]
        points: np.ndarray = np.array(list(itertools.product(*axes))) @ self.affine[:3, :3].T + self.affine[:3, 3]
        return points

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Whether each of (n, 3) points in RAS mm lies within a voxel."""
        index = self._in_voxels(points)
        inside: np.ndarray = ((index >= -0.5) & (index <= np.array(self.shape_3d[::-1]) - 0.5)).all(axis=1)
        return inside

    def meets_box_of(self, points: np.ndarray) -> bool:
        """Whether the box around (n, 3) points, along this grid's axes, meets the grid."""
        index = self._in_voxels(points)
        return bool(((index.max(axis=0) >= -0.5) & (index.min(axis=0) <= np.array(self.shape_3d[::-1]) - 0.5)).all())

    def _in_voxels(self, points: np.ndarray) -> np.ndarray:
        to_index = np.linalg.inv(self.affine)
        return np.asarray(points @ to_index[:3, :3].T + to_index[:3, 3])

    def conflict_with(self, other: "Grid") -> str | None:
        """What shows that the two lie in different spaces, or None if nothing does."""
        if self.space and other.space and self.space.casefold() != other.space.casefold():
            return f"one is in the space {self.space} and the other in {other.space}"
        in_one_template = self.space and other.space and not is_own_space(self.space)
        if self.subject and other.subject and self.subject != other.subject and not in_one_template:
            return "they are of different subjects"
        mine_inside = other.contains(self.lattice(_SAMPLES_PER_AXIS)).mean()
        theirs_inside = self.contains(other.lattice(_SAMPLES_PER_AXIS)).mean()
        if max(mine_inside, theirs_inside) < _LEAST_OVERLAP:
            return "their fields of view hardly overlap"
        return None

    def conflict_of_kind(self, other: "Grid") -> str | None:
        """BIDS names no space for a subject's raw scans, so a subject without a space lies in a scanner."""
        for one, two in (self, other), (other, self):
            if one.is_in_template and two.subject and not two.space and not one.has_voxels_of(two):
                return f"one is in the space {one.space} and the other in a subject's own"
        return None

    @property
    def is_in_template(self) -> bool:
        return self.space is not None and not is_own_space(self.space)


def is_own_space(label: str) -> bool:
    """Whether a BIDS `space` is one that each subject has for itself."""
    return label.casefold() in _OWN_SPACES
