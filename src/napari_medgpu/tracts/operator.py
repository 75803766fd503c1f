"""`track`: its options, and what it says of the outcome."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Progress
from napari_medgpu.core import harmonics, kinds
from napari_medgpu.core.grid import Grid
from napari_medgpu.core.markers import Above, Between, Flag, Label, OfResult, Rare, Section, Unit
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Record, Result, announce
from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.core.types import Device, Mask, Reporter, Seed
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.regions.atlases import atlas
from napari_medgpu.regions.options import AtlasFile
from napari_medgpu.regions.spheres import LARGEST_RADIUS_MM
from napari_medgpu.tracts import tables
from napari_medgpu.tracts.following.field import Field
from napari_medgpu.tracts.following.plan import Plan
from napari_medgpu.tracts.following.rules import Outcome
from napari_medgpu.tracts.following.run import Run
from napari_medgpu.tracts.options import TRACKS, CheckSpace, EndRadius, RegionFile, RegionFiles, SourceFile
from napari_medgpu.tracts.places import Placer, Region
from napari_medgpu.tracts.sources import Method, source_of
from napari_medgpu.tracts.visits.lines import Tally, add_stored
from napari_medgpu.tracts.visits.tallies import Connectome, Density

_SEEDS = 100_000
_SEEDS_PER_LINE = 1000
_MOST_SEEDS = 2**31 - 2

_REGIONS = Section("Regions")
_STEPS = Section("Steps")
_OWN_MASK = Label(empty="the source's")
_Length = Annotated[float | None, Unit("mm"), _STEPS, Rare, Label(empty="by the source")]


def _rehearsals() -> list[dict[str, Any]]:
    fod = Volume(np.tile(harmonics.basis(np.eye(3)[:1], 8).reshape(-1, 1, 1, 1), (1, 2, 2, 8)) / 4, np.eye(4))
    peaks = Volume(np.tile(np.reshape([0.7, -0.1, 0], (3, 1, 1, 1)), (1, 2, 2, 8)), np.eye(4))
    fod.data[0] += 0.5
    return [
        {"source": own, "method": method, "count": 8}
        for own, method in ((fod, "auto"), (fod, "deterministic"), (peaks, "auto"))
    ]


@operator("tracts.track", command="track", gives=(TRACKS,), rehearsals=_rehearsals)
def track(
    source: Annotated[Any, SourceFile(), OfResult],
    seeds: Annotated[Any, RegionFile(), _REGIONS, Label(empty="the whole mask")] = None,
    *,
    count: Annotated[
        int | None, Between(1, _MOST_SEEDS), Flag("--count", short="-n"), Label("Seeds to try", start=_SEEDS)
    ] = None,
    select: Annotated[int | None, Between(1, _MOST_SEEDS), Rare, Label("Streamlines", empty="all there are")] = None,
    method: Method = "auto",
    mask: Annotated[Mask, kinds.MaskFile((kinds.AUTO,), finds_brain=True), _REGIONS, _OWN_MASK] = None,
    waypoints: Annotated[Any, RegionFiles(), _REGIONS, Flag("--waypoint")] = None,
    exclude: Annotated[Any, RegionFiles(), _REGIONS] = None,
    stop: Annotated[Any, RegionFile(), _REGIONS, Label("Stop in")] = None,
    radius: Annotated[float, Between(0, LARGEST_RADIUS_MM), Unit("mm"), _REGIONS, Rare] = 6.0,
    labels: Annotated[Any, AtlasFile(), _REGIONS, Rare, Label("Connectome of", empty="nothing")] = None,
    end_radius: Annotated[EndRadius, _REGIONS] = 4.0,
    check_space: Annotated[CheckSpace, _REGIONS] = True,
    step: Annotated[_Length, Above(0)] = None,
    angle: Annotated[float | None, Between(1, 90), Unit("degrees"), _STEPS, Rare, Label(empty="by the source")] = None,
    cutoff: Annotated[float | None, _STEPS, Rare, Label("Cut-off", empty="by the source")] = None,
    min_length: _Length = None,
    max_length: Annotated[_Length, Above(0)] = None,
    store: Annotated[bool, Rare, Label("Keep the streamlines")] = True,
    seed: Annotated[Seed, Between(0, 2**64 - 1)] = 0,
    device: Device = "auto",
    progress: Reporter = None,
) -> Result:
    """Follow fibres both ways from random seeds.

    FODs are tracked probabilistically, by iFOD2, and so are the samples of a ball-and-sticks fit. Tensors and peaks are
    tracked deterministically. A region is an image on any grid in the source's space, or a sphere: x,y,z,radius in mm.

    Parameters
    ----------
    source
        An FOD image in MRtrix3's basis, an image of peaks, or the folder of a deconvolution, a fit or bedpostx.
    seeds
        The region in which streamlines start. By default the whole mask.
    count
        How many seeds are tried. By default 100,000, or 1,000 for each streamline to select.
    select
        Stop as soon as so many streamlines are kept.
    method
        auto is probabilistic where the source allows it. peaks is deterministic, along a result's direction maps.
    mask
        Streamlines end where they leave it. By default, and with auto, the source's own mask, or for a fit that had
        none, the brain.
    waypoints
        A streamline is kept only if it passes through every one of these regions, in any order.
    exclude
        A streamline is dropped if it passes through any of these regions.
    stop
        Streamlines end where they enter this region.
    radius
        That of spheres which are given as x,y,z alone.
    labels
        An atlas in the source's space, for which a connectome is counted too.
    step
        By default half a voxel for iFOD2, 0.5 mm for samples, and a tenth of a voxel otherwise.
    angle
        The sharpest turn in a step. By default 45 for iFOD2, 78.5 for samples, 35 for several directions in a voxel,
        and 60 otherwise.
    cutoff
        Streamlines end where the FOD's amplitude, FA or a stick's share is lower. By default 0.1, or 0.01 for samples
        of sticks.
    min_length
        Shorter streamlines are dropped. By default 5 voxels, or 0 for samples.
    max_length
        Streamlines end at this length. By default 100 voxels or the width of the image, or 2,000 steps for samples.
    store
        Without it, only the density and the connectome are made, and memory does not grow with the seeds.

    Returns
    -------
    Result
        The streamlines ``tracks``, as tracks.tck or in ``outputs``; ``density``, the number that pass through each
        voxel; and with labels, the tables ``connectome`` and ``matrix``.

    References
    ----------
    Tournier et al. 2010, Proc. ISMRM 1670.
    Behrens et al. 2007, doi:10.1016/j.neuroimage.2006.09.018.

    Examples
    --------
    >>> peaks = np.zeros((3, 3, 3, 20))
    >>> peaks[0] = -0.8
    >>> lines = track(peaks, (10, 1, 1, 0.5), count=5, device="cpu").outputs["tracks"]
    >>> lines.lengths_mm.round().tolist()
    [20.0, 20.0, 20.0, 20.0, 20.0]
    """
    record = Record("tracts.track")
    field = source if isinstance(source, Field) else None
    fibres = field.source if field else source_of(source, method)
    image = fibres.image
    plan = Plan.of(fibres, method, step=step, angle=angle, cutoff=cutoff, min_length=min_length, max_length=max_length)
    _check_source(image, record)
    placer = Placer(image, radius, check_space, record.warn, lambda file: record.inputs.extend(filter(None, [file])))
    inside = None if mask is None or (isinstance(mask, str) and mask == kinds.AUTO) else placer.region(mask, "mask")
    starts = None if seeds is None else placer.region(seeds, "seeds")
    ends = None if stop is None else placer.region(stop, "stop")
    wanted = placer.regions(waypoints, "waypoints")
    unwanted = placer.regions(exclude, "exclude")
    nodes = None if labels is None else placer.volume(atlas(labels))
    if not (fibres.is_weighted or inside):
        record.warn(f"{image.name} has no FA or other weight to end streamlines by. Give a mask of the white matter.")
    count = count or (min(_SEEDS_PER_LINE * select, _MOST_SEEDS) if select else _SEEDS)
    announce(progress, ["density"], [tables.CONNECTOME, tables.MATRIX] if nodes else [])
    counter = Progress(progress, select or count)

    with compute.on(field.device if field else device) as backend:
        field = field or Field(backend, fibres)
        allowed = inside or field.support(backend)
        starts = starts or allowed
        follower = plan.follower(backend, field, starts, allowed, ends, seed)
        density = Density(backend, Grid.of(image))
        connectome = None if nodes is None else Connectome(backend, nodes, end_radius)
        tallies: list[Tally] = [density] if connectome is None else [density, connectome]
        run = Run(follower, wanted, unwanted, [] if select else tallies, store=store or bool(select))
        if select:
            run.track_until(select, count, counter)
        else:
            run.track(count, counter)
        lines = None
        if store or select:
            points, offsets, count = run.stored(select)
            lines = Streamlines(points, offsets, grid=image if image.placed else None, name=TRACKS)
        if lines and select:
            add_stored(backend, lines, tallies, Progress(None, 1))
        counts = density.counts()
    counter.finish()

    kept = run.kept if lines is None else len(lines)
    record.warnings += _warnings(run, plan, starts, wanted, unwanted, ends)
    if select and 0 < kept < select:
        record.warn(f"{count:,} seeds gave only {kept:,} of the {select:,} streamlines to select. Raise count.")
    summary: dict[str, Any] = {"algorithm": plan.algorithm, "seeds": count, "streamlines": kept}
    found = {}
    if connectome and nodes:
        found = tables.of_connectome(connectome, nodes, tables.Owner.of_image(image), record, summary)
    settings = {name: getattr(plan, name) for name in ("step", "angle", "cutoff", "min_length", "max_length")}
    record.shared_settings = settings | {
        "algorithm": plan.algorithm,
        "streamlines" if select else "seeds": select or count,
    }
    regions = {"seeds": starts, "mask": inside, "stop": ends}
    settings |= {name: region and region.name for name, region in regions.items()}
    settings |= {"waypoints": [own.name for own in wanted], "exclude": [own.name for own in unwanted]}
    return record.result(
        image,
        [tables.density_map(image, counts)],
        device=backend.description,
        settings=settings | {"labels": nodes and nodes.name},
        summary=summary,
        tables=found,
        outputs={TRACKS: lines} if store else {},
    )


def _check_source(image: Volume, record: Record) -> None:
    """Vectors turn with the anatomy when they are carried through a transform, but FODs and samples do not."""
    actions = [step.action for step in image.history]
    since = actions[actions.index("analysed") :] if "analysed" in actions else []
    if "registered" in since and image.known.kind != "direction":
        raise MedGPUError(
            f"{image.name} was carried into another space, which does not turn its fibres. Track in the scan's own "
            "space, and carry the streamlines with register.apply."
        )
    if image.placed and not image.header.has_orientation:
        record.warn(f"The header of {image.name} gives no orientation, so left and right are a guess.")


def _warnings(
    run: Run, plan: Plan, seeds: Region, waypoints: Sequence[Region], exclusions: Sequence[Region], stop: Region | None
) -> list[str]:
    """Why no streamline was kept, and which regions none met."""
    if run.outcomes[Outcome.NO_START] == run.seeds:
        return [
            f"No streamline could start in {seeds.name}: nothing there is above the cut-off of {plan.cutoff:g}. "
            "Move the seeds into white matter, or lower cutoff."
        ]
    if not (tracked := int(run.outcomes[Outcome.ENDED] + run.outcomes[Outcome.STOPPED])):
        return [
            f"Every streamline was shorter than {plan.min_length:g} mm. Lower min_length or cutoff, or move the seeds."
        ]
    roles = [*(("waypoint", own) for own in waypoints), *(("exclusion region", own) for own in exclusions)]
    missed = [f"{role}, {region.name}" for (role, region), met in zip(roles, run.met, strict=True) if not met]
    if stop and not run.outcomes[Outcome.STOPPED]:
        missed.append(f"stopping region, {stop.name}")
    texts = [f"None of the {tracked:,} streamlines met the {name}. Check where it lies." for name in missed]
    if not run.kept and run.met[: len(waypoints)].all():
        rules = ["met every waypoint"] if waypoints else []
        rules += ["avoided the exclusion regions"] if exclusions else []
        texts.append(f"None of the {tracked:,} streamlines {' and '.join(rules)}. Check the regions, or raise count.")
    return texts
