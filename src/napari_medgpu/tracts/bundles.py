"""`measure` and `profile`: a map over a bundle, and along it. Both run on the CPU."""

from typing import Annotated, Any, Literal

import numpy as np

from napari_medgpu.compute import Progress, in_threads, spans, to_host
from napari_medgpu.core.grid import Grid
from napari_medgpu.core.markers import Between, Label, Rare
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Record, Result, announce
from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.core.types import Image, Reporter
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import as_volume
from napari_medgpu.io.metadata.known_text import history_fields
from napari_medgpu.regions.table import OK, UNKNOWN
from napari_medgpu.tracts import cores
from napari_medgpu.tracts.counting import placed_beside, stand_in
from napari_medgpu.tracts.options import CheckSpace, Tracks, as_streamlines
from napari_medgpu.tracts.tables import Owner
from napari_medgpu.tracts.visits.lines import parts_of

BUNDLE = "bundle"
PROFILE = "profile"

_POINTS_PER_TASK = 1 << 18
_MOST_PROFILED = 20_000  # streamlines
_PROFILED_PER_TASK = 1024
_WELL_COVERED = 0.9


def _rehearsals() -> list[dict[str, Any]]:
    lines = Streamlines([[(0, 0, 0), (2, 0, 0)], [(0, 1, 0), (2, 1, 0)]])
    return [{"tracks": lines, "image": Volume(np.ones((1, 2, 3)), np.eye(4))}]


@operator("tracts.measure", command="bundle", cohort_table=BUNDLE, rehearsals=_rehearsals)
def measure(
    tracks: Tracks, image: Annotated[Image, Label("Map")], *, check_space: CheckSpace = True, progress: Reporter = None
) -> Result:
    """Average a map over a bundle of streamlines.

    The map is interpolated along each streamline, and each streamline's mean counts alike. Voxels without data do not
    count.

    Parameters
    ----------
    image
        A 3D map, such as FA, on any grid in the streamlines' space.

    Returns
    -------
    Result
        The table ``bundle``, with one row: the ``mean``, ``median`` and ``sd`` of the streamlines' means, their number
        and their mean ``length_mm``, and the ``coverage``, which is the share of their length that has data.

    Examples
    --------
    >>> ramp = Volume(np.array([[[1.0, 2, 3]]]), np.eye(4))
    >>> measure(Streamlines([[(0, 0, 0), (2, 0, 0)]]), ramp).summary["mean"]
    2.0
    """
    import pandas

    record = Record("tracts.measure")
    lines = as_streamlines(tracks)
    sampler = _Sampler(placed_beside(lines, as_volume(image), record, check_space=check_space))
    announce(progress, [], [BUNDLE])
    counter = Progress(progress, len(lines))
    parts = in_threads(
        lambda part: sampler.sums_along(lines, part),
        parts_of(lines, _POINTS_PER_TASK),
        lambda part: counter.advance(part.stop - part.start),
    )
    totals, covered, lengths = np.hstack(parts)
    means = totals[covered > 0] / covered[covered > 0]
    coverage = float(covered.sum() / max(lengths.sum(), 1e-30))
    sampler.check_coverage(coverage, lines, record)
    figures = {
        "streamlines": len(means),
        "length_mm": float(lengths[covered > 0].mean()),
        "coverage": coverage,
        "mean": float(means.mean()),
    }
    spread = {"median": np.median(means), "sd": means.std(ddof=1) if len(means) > 1 else np.nan}
    row = {"label": 1, "name": BUNDLE, **figures, **spread, "status": OK, "quantity": sampler.quantity}
    table = pandas.DataFrame([sampler.owner(lines) | row])
    return record.result(
        stand_in(lines), [], device="cpu", settings=sampler.settings(lines), summary=figures, tables={BUNDLE: table}
    )


@operator("tracts.profile", command="profile", cohort_table=PROFILE, rehearsals=_rehearsals)
def profile(
    tracks: Tracks,
    image: Annotated[Image, Label("Map")],
    *,
    nodes: Annotated[int, Between(2, 1000)] = 100,
    along: Annotated[Literal["auto", "x", "y", "z"], Rare] = "auto",
    check_space: CheckSpace = True,
    progress: Reporter = None,
) -> Result:
    """Measure a map at equal steps along a bundle of streamlines.

    The streamlines are turned to run one way and cut into equal parts. At each node, those near the bundle's core
    weigh most. They should all run between the same two ends.

    Parameters
    ----------
    image
        A 3D map, such as FA, on any grid in the streamlines' space.
    nodes
        The number of points along the bundle.
    along
        The first node is the end that lies further left (x), back (y) or down (z). auto takes the axis on which the
        ends differ most.

    Returns
    -------
    Result
        The table ``profile``, with a row for each node: its ``label`` from 1, the ``distance_mm`` along the core, the
        core's ``x``, ``y`` and ``z``, and the map's weighted ``mean`` and ``sd``.

    References
    ----------
    Yeatman et al. 2012, doi:10.1371/journal.pone.0049790.

    Examples
    --------
    >>> ramp = Volume(np.array([[[1.0, 2, 3]]]), np.eye(4))
    >>> profile(Streamlines([[(2, 0, 0), (0, 0, 0)]]), ramp, nodes=3).tables["profile"]["mean"].tolist()
    [1.0, 2.0, 3.0]
    """
    import pandas

    record = Record("tracts.profile")
    lines = as_streamlines(tracks)
    sampler = _Sampler(placed_beside(lines, as_volume(image), record, check_space=check_space))
    announce(progress, [], [PROFILE])
    counter = Progress(progress, 2)
    chosen = np.flatnonzero(lines.counts)
    chosen = chosen[np.linspace(0, len(chosen) - 1, min(len(chosen), _MOST_PROFILED)).astype(int)]
    resampled = in_threads(lambda part: lines[chosen[part]].resampled(nodes), spans(len(chosen), _PROFILED_PER_TASK))
    points, course = cores.oriented(np.concatenate(resampled), along)
    weights = cores.weights_about_core(points)
    counter.advance()
    values, has_data = (own.reshape(weights.shape) for own in sampler.at(points.reshape(-1, 3)))
    coverage = (weights * has_data).sum(axis=0)
    sampler.check_coverage(float(coverage.mean()), lines, record)
    with np.errstate(invalid="ignore"):
        means = (weights * has_data * values).sum(axis=0) / coverage
        variances = (weights * has_data * (values - means) ** 2).sum(axis=0) / coverage
    core = points.mean(axis=0, dtype=np.float64)
    distances = np.append(0, np.cumsum(np.linalg.norm(np.diff(core, axis=0), axis=1)))
    if cores.is_scattered(points, distances[-1]):
        record.warn(
            f"The streamlines of {lines.name} do not run between the same two ends, so a node is not one place. "
            "Select one bundle, with waypoints."
        )
    labels = np.arange(1, nodes + 1)
    columns = {
        "label": labels,
        "name": [f"node {label} of {nodes}" for label in labels],
        "distance_mm": distances,
        **dict(zip("xyz", core.T, strict=True)),
        "coverage": coverage,
        "mean": means,
        "sd": np.sqrt(variances),
        "status": np.where(coverage > 0, OK, "no data"),
        "quantity": f"{sampler.quantity.replace(UNKNOWN, 'map')}, {course}",  # a group must agree in it
    }
    counter.finish()
    summary = {"streamlines": len(lines), "used": len(chosen), "course": course, "core_length_mm": float(distances[-1])}
    table = pandas.DataFrame(sampler.owner(lines) | columns)
    return record.result(
        stand_in(lines), [], device="cpu", settings=sampler.settings(lines), summary=summary, tables={PROFILE: table}
    )


class _Sampler:
    """Trilinear interpolation of a map, over the voxels that have data."""

    def __init__(self, image: Volume) -> None:
        if image.n_frames > 1:
            raise MedGPUError(f"{image.name} has {image.n_frames} frames. Give a 3D map, such as FA.")
        self._image = image
        grid = Grid.of(image)
        values = to_host(image.data).reshape(grid.shape_3d).astype(np.float32)
        has_data = np.isfinite(values)
        if image.covered is not None:
            has_data &= image.covered.reshape(values.shape)
        values = np.where(has_data, values, np.float32(0))
        self._sampled = values.ravel(), has_data.astype(np.float32).ravel(), values.shape, np.linalg.inv(grid.affine)
        self.quantity = image.known.quantity or UNKNOWN

    def owner(self, lines: Streamlines) -> dict[str, str]:
        own = Owner.of_lines(lines)
        return Owner(f"{own.image}_{self._image.name}", self._image.known.entities.get("sub") or own.subject).columns

    def settings(self, lines: Streamlines) -> dict[str, object]:
        histories = {self.owner(lines)["image"]: history_fields(self._image.history)}
        return {"image": self._image.name, "histories": histories}

    def at(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values at (n, 3) points, and whether each has any: whether most of its weight is on voxels with data."""
        from napari_medgpu.tracts.bundles_cpu import values_at

        def sample(part: slice) -> np.ndarray:
            own = np.empty((2, part.stop - part.start))
            values_at(self._sampled, np.ascontiguousarray(points[part], np.float64), own)
            return own

        out = np.hstack(in_threads(sample, spans(len(points), _POINTS_PER_TASK)))
        return out[0], out[1] > 0

    def sums_along(self, lines: Streamlines, part: slice) -> np.ndarray:
        """(3, lines): the integral of the map along each, the length that has data, and the whole length."""
        from napari_medgpu.tracts.bundles_cpu import sums_along

        edges = lines.offsets[part.start : part.stop + 1]
        out = np.empty((3, len(edges) - 1))
        sums_along(self._sampled, float(self._image.spacing_mm.min()), lines.points, edges, out)
        return out

    def check_coverage(self, coverage: float, lines: Streamlines, record: Record) -> None:
        if not coverage > 0:
            raise MedGPUError(f"{self._image.name} has no data along {lines.name}. Check that they are in one space.")
        if coverage < _WELL_COVERED:
            record.warn(
                f"{self._image.name} has data along only {coverage:.0%} of {lines.name}. The rest was left out."
            )
