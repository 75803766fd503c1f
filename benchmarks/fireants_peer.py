"""Registration beside FireANTs, on the same GPU."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import napari_medgpu as mg
from benchmarks.deformable import brains
from benchmarks.timing import Row, measure, peer


def run(device: str, quick: bool) -> Iterator[Row]:
    if device == "cpu":
        yield {"job": "FireANTs", "note": "not timed: there is no GPU"}
        return
    yield registration(device, 2 if quick else 1)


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
    """Over three scales, from the centres of the grids."""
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
    affine = AffineRegistration([4, 2, 1], [200, 100, 50], *images, optimizer_lr=3e-3, init_rigid="cof", **quiet)
    affine.optimize()
    warp = GreedyRegistration(
        [4, 2, 1], [100, 50, 20], *images, init_affine=affine.get_affine_matrix().detach(), **quiet
    )
    warp.optimize()
    return warp.evaluate(*images).detach().cpu().numpy()[0, 0]
