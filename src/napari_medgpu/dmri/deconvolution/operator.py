"""`deconvolve`: from a scan to its FODs."""

from functools import partial
from typing import Annotated, Any, Literal

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Backend, Progress, cancellable
from napari_medgpu.core import harmonics, kinds, phantom
from napari_medgpu.core.gradients import fsl_to_scanner, in_fsl_frame
from napari_medgpu.core.markers import MODEL, Defining, Flag, FromStep, Label, OfScan, Rare, Section
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Map, Record, Result, announce
from napari_medgpu.core.types import Device, Image, Mask, Reporter
from napari_medgpu.core.volume import Volume
from napari_medgpu.dmri.deconvolution import estimation
from napari_medgpu.dmri.deconvolution.peaks import PEAKS, Peaks
from napari_medgpu.dmri.deconvolution.responses import RESPONSES, ResponseFiles, Responses, given_responses
from napari_medgpu.dmri.deconvolution.shelled import Shells, per_voxel
from napari_medgpu.dmri.deconvolution.solvers import OneShell, SeveralShells, Solver
from napari_medgpu.dmri.measurements import Selection, measurements_of
from napari_medgpu.dmri.scan.orientation import GradientCheck, check_orientation
from napari_medgpu.dmri.scan.shells import Numbers, as_setting, not_dropped
from napari_medgpu.dmri.scan.table import table_of
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import as_mask, as_volume
from napari_medgpu.io.metadata.gradient_files import GradientsLike, without_gradient_fault

_VOLUMES = Section("Volumes")
_SCALINGS = {None: "as the signal shows", True: "scale the b-values", False: "are ignored"}
_TISSUES = {"auto": "as the shells allow", 1: "white matter", 2: "white matter and CSF", 3: "white, grey and CSF"}
_MASKS = Label(titles={None: "its own, or a head's brain", kinds.ALL: "all voxels"})
_ISOTROPIC = {"gm": "grey matter", "csf": "CSF"}
_ORDINALS = ("highest", "second", "third")
_DIRECTIONS = ("direction", "direction2", "direction3")
_UNIT_SIGNAL = np.sqrt(4 * np.pi)  # takes a tissue's first coefficient to its share of its response
_ODD_SCALE = 4


def _rehearsals() -> list[dict[str, Any]]:
    fibre = [[3500, 0, 0], [1800, -600, 100], [1200, -600, 200]]
    scan = phantom.diffusion_scan()
    return [{"dwi": scan, "tissues": 1}, {"dwi": scan, "responses": [fibre, [[3500], [200], [10]]]}]


@operator("dmri.deconvolve", command="deconvolve", suffix="dwi", gives=("fod",), revision=2, rehearsals=_rehearsals)
def deconvolve(
    dwi: Annotated[Image, Label("Scan")],
    *,
    gradients: Annotated[GradientsLike | None, kinds.GradientFiles(), OfScan] = None,
    mask: Annotated[Mask, kinds.MaskFile((kinds.AUTO, kinds.ALL), finds_brain=True), FromStep("mask"), _MASKS] = None,
    tissues: Annotated[Literal["auto", 1, 2, 3], MODEL, Defining, Label(titles=_TISSUES)] = "auto",
    responses: Annotated[Any, ResponseFiles(), MODEL, Rare, Flag("--response"), Label(empty="from the scan")] = None,
    lmax: Annotated[Literal[2, 4, 6, 8], MODEL, Rare, Label("Highest order")] = 8,
    shells: Annotated[Numbers, _VOLUMES, Rare, Flag("--shells", "B,B|all")] = "all",
    drop: Annotated[Numbers | None, OfScan, _VOLUMES, Rare, Flag("--drop", "N,N"), Label(empty="no volume")] = None,
    b_scaling: Annotated[bool | None, OfScan, _VOLUMES, Rare, Label("Vector lengths", _SCALINGS)] = None,
    match_gains: Annotated[bool, _VOLUMES, Rare] = True,
    gradient_check: Annotated[GradientCheck, _VOLUMES] = "refuse",
    device: Device = "auto",
    progress: Reporter = None,
) -> Result:
    """Find each voxel's fibre orientation distribution (FOD), by constrained spherical deconvolution.

    The responses are estimated from the scan. With two or more shells, grey matter and CSF are fitted too, which keeps
    them out of the FODs.

    Parameters
    ----------
    dwi
        A diffusion scan, corrected for motion and eddy currents, with a shell of 12 or more directions.
    gradients
        FSL's two files, MRtrix's .b file or a Camino scheme. By default the scan's own.
    mask
        The voxels to fit, auto for the brain, or all. By default the mask that a preprocessed scan remembers, or the
        brain if the scan can hold a human head, and otherwise all that have signal.
    tissues
        1 is white matter, on the highest shell. 2 adds CSF, and 3 grey matter, which needs two shells besides b = 0.
    responses
        In place of the scan's own, as for a group: MRtrix's file for each tissue, in any order, or the folder of an
        earlier deconvolution.
    lmax
        The highest order of the harmonics. 8 gives 45 coefficients.
    shells
        The b-values to use besides the references, such as "1000,3000".
    drop
        Volumes to leave out, counting from 0, such as "3,7,10-12".
    b_scaling
        Whether to multiply each b-value by its vector's squared length. By default the signal tells.
    match_gains
        Find series that were joined at different gains, and bring them to one scale.

    Returns
    -------
    Result
        ``fod``, in MRtrix3's basis and scanner (RAS) axes; the amounts ``wm``, ``gm`` and ``csf``; the highest peaks as
        ``direction``, ``direction2`` and ``direction3``, with their heights ``peak1`` to ``peak3``; and the table
        ``responses``.

    References
    ----------
    Tournier et al. 2007, doi:10.1016/j.neuroimage.2007.02.016.
    Jeurissen et al. 2014, doi:10.1016/j.neuroimage.2014.07.061.

    Examples
    --------
    >>> result = deconvolve(phantom.diffusion_scan(), tissues=1, device="cpu")
    >>> result["fod"].shape, round(float(result["direction"].data[0].mean()), 2)
    ((45, 4, 4, 4), 1.0)
    """
    record = Record("dmri.deconvolve")
    volume = as_volume(dwi, "dwi")
    volume.require_frames(7, "deconvolution", "Give the whole scan, with a volume for each gradient.")
    if gradients is not None:
        volume = without_gradient_fault(volume)
    usable = not_dropped(drop, volume.n_frames, volume.name)
    verdict = check_orientation(volume, table_of(volume, gradients), gradient_check, usable)
    table = in_fsl_frame(verdict.gradients, volume.affine) if volume.placed else verdict.gradients
    inside = _voxels_to_fit(volume, mask, table.bvals, device, progress)
    voxels = int(np.count_nonzero(inside))
    counter = Progress(progress, voxels)
    selection = Selection(shells, drop, b_scaling, match_gains)
    measure = partial(measurements_of, volume, table, selection, "deconvolution", 0, None, is_plain=True)
    measurements = measure() if compute.is_cupy(volume.data) else cancellable(measure, counter)
    gathered = measurements.gathering(volume, inside, counter, may_begin=True)
    assert measurements.gradients is not None
    scheme = Shells.of(
        measurements.gradients, fsl_to_scanner(volume.affine) if volume.placed else np.eye(3), volume.name
    )
    chosen = None if responses is None else given_responses(responses, scheme, volume.name)
    wanted = _tissue_count(tissues, chosen, scheme, volume.name)
    announce(progress, ["fod", "wm", *_DIRECTIONS, *(f"peak{n + 1}" for n in range(PEAKS))], [RESPONSES])
    signals = gathered()
    summary: dict[str, Any] = {"gradients": verdict.finding}

    with compute.on(device) as backend:
        signals = backend.kept(signals)
        sketch = estimation.Sketch.of(backend, signals, scheme, Progress(lambda *_: counter.advance(0), 1))
        if not (has_signal := sketch.has_signal).any():
            raise MedGPUError(f"No voxel of {volume.name} has a finite signal above 0. Check the scan and the mask.")
        if chosen is None:
            is_interior = estimation.interior(inside, volume.spacing_mm)
            estimate = partial(estimation.estimated, backend, signals, scheme, sketch, is_interior, wanted, volume.name)
            chosen, summary["single_fibre_voxels"] = estimate() if backend.is_gpu else cancellable(estimate, counter)
            _check_tissues_found(chosen, wanted, tissues, volume.name, record)
        order = min(lmax, 2 * int(np.flatnonzero(chosen.tissues["wm"].any(axis=0))[-1]))
        if not has_signal.all():
            signals = signals[:, np.flatnonzero(has_signal)]
            counter.advance(voxels - signals.shape[1])
        rows = _deconvolved(backend, signals, scheme, chosen, order, counter)

    fitted = np.zeros_like(inside)
    fitted[inside] = has_signal
    maps = _maps(volume, fitted, rows, chosen, order)
    record.warnings += filter(None, [verdict.warning, *measurements.warnings])
    _warn(record, volume, rows, chosen, order, were_given=responses is not None)
    record.shared_settings = {"tissues": len(chosen.tissues), "lmax": order, "shells": as_setting(shells)}
    settings = measurements.settings | {"responses": "estimated" if responses is None else "given"}
    settings |= {"gradient_change": verdict.change} if verdict.change else {}
    used = ", ".join(f"{b:.0f}" for b in scheme.bvals[chosen.shells])
    return record.result(
        volume,
        maps,
        device=backend.description,
        settings=settings,
        summary={"voxels": rows.shape[1], "tissues": ", ".join(chosen.tissues), "shells": used, "lmax": order}
        | summary,
        tables={RESPONSES: chosen.table(scheme)},
        mask=fitted,
        gradients=measurements.gradients,
    )


def _voxels_to_fit(volume: Volume, mask: Mask, bvals: np.ndarray, device: str, progress: Reporter) -> np.ndarray:
    from napari_medgpu.anatomy.brain import STEPS, find_brain, obstacle_to_template

    def brain() -> np.ndarray:
        with compute.on(device) as backend:
            return find_brain(backend, volume, bvals=bvals, counter=Progress(progress, STEPS)).mask

    everywhere = np.ones(volume.grid_shape, bool)
    if mask is None:
        if (remembered := volume.remembered_mask) is not None:
            return np.array(remembered)
        covered = volume.covered
        found = everywhere if obstacle_to_template(volume) else brain()
        return found if covered is None else found & covered
    word = mask if isinstance(mask, str) else ""
    if word == kinds.ALL:
        return everywhere
    return brain() if word == kinds.AUTO else np.asarray(as_mask(mask, volume))


def _tissue_count(asked: str | int, given: Responses | None, shells: Shells, scan: str) -> int:
    if isinstance(asked, str):
        return len(given.tissues) if given else 3 if len(shells.members) >= 3 else 1
    if given and len(given.tissues) != asked:
        raise MedGPUError(f"tissues is {asked}, but {len(given.tissues)} responses were given. Leave tissues out.")
    if asked > len(shells.members):
        raise MedGPUError(
            f"{asked} tissues need as many b-values, counting b = 0, and {scan} has {len(shells.members)}. "
            "Ask for fewer."
        )
    return asked


def _check_tissues_found(found: Responses, wanted: int, asked: str | int, scan: str, record: Record) -> None:
    if len(found.tissues) == wanted:
        return
    cause = f"No voxels of pure {'grey matter or ' if wanted == 3 else ''}CSF were found in {scan}"
    if asked != "auto":
        raise MedGPUError(f"{cause}. Give a mask of the whole brain, the responses, or fewer tissues.")
    record.warn(f"{cause}, so white matter alone was fitted, on one shell. For three tissues, give their responses.")


def _deconvolved(
    backend: Backend, signals: Array, shells: Shells, responses: Responses, order: int, progress: Progress
) -> np.ndarray:
    """(rows, voxels): the FOD's coefficients, the isotropic tissues, and each peak's x, y, z and height."""
    xp = backend.xp
    solver: Solver
    if len(responses.tissues) == 1:
        used = shells.members[responses.shells[0]]
        solver = OneShell(backend, shells.vectors[used], responses.tissues["wm"][0], order)
    else:
        used = np.arange(len(signals))
        solver = SeveralShells(
            backend, shells.vectors, [own[shells.of_measurements] for own in responses.tissues.values()], order
        )
    measurements = backend.upload(used)
    peaks = Peaks(backend, order)
    count = harmonics.coefficient_count(order)

    def job(batch: Array) -> Array:
        solutions = solver(batch[measurements])
        return xp.concatenate([solutions, peaks(solutions[:count]).reshape(4 * PEAKS, -1)])

    if not backend.is_gpu:  # the first call may compile
        cancellable(partial(job, backend.upload(signals[:, :1])), progress)
    rows = count + len(responses.tissues) - 1 + 4 * PEAKS
    return per_voxel(backend, job, signals, rows, solver.bytes_per_voxel + peaks.bytes_per_voxel, progress)


def _maps(volume: Volume, fitted: np.ndarray, rows: np.ndarray, responses: Responses, order: int) -> list[Map]:
    count = harmonics.coefficient_count(order)
    frame = "in RAS axes" if volume.placed else "in the gradients' frame"
    described = [(rows[:count], "fod", "scalar", f"The fibre orientation distribution, in MRtrix3's basis, {frame}")]
    for row, tissue in zip([0, count, count + 1], responses.tissues, strict=False):
        text = f"The signal of {_ISOTROPIC.get(tissue, 'white matter')}, as a multiple of its response"
        described.append((np.float32(_UNIT_SIGNAL) * rows[row], tissue, "scalar", text))
    for number, peak in enumerate(rows[-4 * PEAKS :].reshape(PEAKS, 4, -1)):
        described.append((peak[:3], _DIRECTIONS[number], "direction", f"The FOD's {_ORDINALS[number]} peak, {frame}"))
        described.append((peak[3], f"peak{number + 1}", "scalar", f"The height of the FOD's {_ORDINALS[number]} peak"))

    def map_of(item: tuple[np.ndarray, str, Any, str]) -> Map:
        values, name, kind, text = item
        image = volume.scatter(values, fitted, name)
        weight = f"peak{_DIRECTIONS.index(name) + 1}" if kind == "direction" else None
        image = image.knowing(frames="channels") if name == "fod" else image
        return Map(image, kind, text, weight=weight, primary=name == "direction")

    return compute.in_threads(map_of, described)


def _warn(
    record: Record, volume: Volume, rows: np.ndarray, responses: Responses, order: int, *, were_given: bool
) -> None:
    if not volume.header.has_orientation:
        record.warn(f"The header of {volume.name} gives no orientation, so left and right in the FODs are a guess.")
    count = harmonics.coefficient_count(order)
    typical = _UNIT_SIGNAL * np.quantile(rows[0] + rows[count : count + len(responses.tissues) - 1].sum(axis=0), 0.9)
    if were_given and not 1 / _ODD_SCALE < typical < _ODD_SCALE:
        record.warn(
            f"The signal of {volume.name} is about {typical:.2g} times that of the given responses, and so are its "
            "FODs. Scale the cut-off of tracking alike, or bring the scans to one intensity."
        )
