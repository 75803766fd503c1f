"""Registration beside FireANTs, and tractography beside cuslines, each on the same GPU."""

import math
from collections.abc import Iterator
from functools import partial

import nibabel
import numpy as np

import napari_medgpu as mg
from benchmarks.deconvolution import brain
from benchmarks.deformable import brains
from benchmarks.timing import Row, measure, peer
from napari_medgpu.core import harmonics

_SEEDS = 100_000
_STEP_VOXELS = 0.5
_DEGREES = 45
_CUTOFF = 0.1


def run(device: str, quick: bool) -> Iterator[Row]:
    if device == "cpu":
        yield {"job": "Peers on a GPU", "note": "not timed: there is no GPU"}
        return
    yield registration(device, 2 if quick else 1)
    yield tracking(device)


def registration(device: str, size_mm: int) -> Row:
    moving, fixed = brains(size_mm)
    ours = partial(mg.register.align, moving, fixed, model="deformable", device=device)
    row = {"job": f"`register.align`, affine and deformable, {size_mm} mm brains"} | measure(ours, 3)
    if not peer("fireants.registration"):
        return row | {"note": "FireANTs is not installed"}
    theirs = partial(_by_fireants, moving, fixed, device)
    inside = fixed.data > 0
    found = [np.corrcoef(image[inside], fixed.data[inside])[0, 1] for image in (ours()["aligned"].data, theirs())]
    note = f"the aligned brain correlates at {found[0]:.3f}, and the peer's at {found[1]:.3f}"
    peer_seconds = measure(theirs, 1)["seconds"]
    return row | {"peer": "FireANTs, without its fused kernels", "peer_seconds": peer_seconds, "note": note}


def _by_fireants(moving: mg.Volume, fixed: mg.Volume, device: str) -> np.ndarray:
    """Three scales with 200, 100 and 50 affine iterations, and 100, 50 and 20 deformable ones."""
    import SimpleITK
    from fireants.io import BatchedImages, Image
    from fireants.registration.affine import AffineRegistration
    from fireants.registration.greedy import GreedyRegistration

    def batch(volume: mg.Volume) -> BatchedImages:
        image = SimpleITK.GetImageFromArray(volume.data / volume.data.max())
        image.SetSpacing(volume.spacing_mm[::-1].tolist())
        image.SetOrigin(volume.affine[:3, 3].tolist())
        return BatchedImages([Image(image, device=device)])

    images = batch(fixed), batch(moving)
    quiet = {"progress_bar": False, "cc_kernel_size": 5}
    affine = AffineRegistration([4, 2, 1], [200, 100, 50], *images, optimizer_lr=3e-3, **quiet)
    affine.optimize()
    warp = GreedyRegistration(
        [4, 2, 1], [100, 50, 20], *images, init_affine=affine.get_affine_matrix().detach(), **quiet
    )
    warp.optimize()
    return warp.evaluate(*images).detach().cpu().numpy()[0, 0]


def tracking(device: str) -> Row:
    """cuslines starts a line for each peak and samples another way, so the peer's time is for as many steps."""
    scan, mask = brain(230_000, {0: 4, 3000: 60})
    result = mg.dmri.deconvolve(scan, mask=mask, device=device)
    ours = partial(mg.tracts.track, result["fod"], mask, mask=mask, count=_SEEDS, device=device)
    row = {"job": f"`tracts.track`, {_SEEDS:,} seeds, probabilistic"} | measure(ours, 3)
    if not (cuslines := peer("cuslines")):
        return row | {"note": "cuslines is not installed"}
    from dipy.data import default_sphere as sphere

    to_amplitudes = harmonics.basis(sphere.vertices * (-1, 1, 1), 8).astype(np.float32)
    amplitudes = np.maximum(result["fod"].data.T @ to_amplitudes.T, 0)
    random = np.random.default_rng(0)
    seeds = random.choice(np.argwhere(mask.data.T), _SEEDS) + random.uniform(-0.5, 0.5, (_SEEDS, 3))
    arrays = amplitudes, result["peak1"].data.T, _CUTOFF, sphere.vertices, sphere.edges
    options = {"sphere_symm": True, "max_angle": math.radians(_DEGREES), "step_size": _STEP_VOXELS}
    with cuslines.Tracker(cuslines.ProbDirectionGetter(), *arrays, **options) as tracker:
        theirs = partial(tracker.generate_sft, seeds.astype(np.float32), nibabel.Nifti1Image(mask.data.T, mask.affine))
        their_lines = theirs().streamlines
        their_seconds = float(str(measure(theirs, 1)["seconds"]))
    their_steps = their_lines.total_nb_rows - len(their_lines)
    steps = ours().outputs["tracks"].lengths_mm.sum() / (_STEP_VOXELS * mask.spacing_mm[0])
    note = f"{steps / 1e6:.1f} million steps; the peer's time is scaled from {their_steps / 1e6:.1f} million"
    return row | {
        "peer": f"cuslines ({cuslines.BACKEND})",
        "peer_seconds": their_seconds * steps / their_steps,
        "note": note,
    }
