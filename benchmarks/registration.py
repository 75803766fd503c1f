"""`register.align`: rigid across contrasts with the search, and a raw head to MNI. The heads are synthetic."""

from functools import partial

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from benchmarks.timing import Row, measure, noise, peer, seconds


def _head(levels: list[float], scalp: float, step: int, degrees: float) -> mg.Volume:
    """A shaded, noisy head whose fluid, grey and white matter have these `levels`, with a header that is tilted."""
    template = mg.anatomy.template()
    brain = np.pad(np.asarray(template.data, np.float32), ((24, 19), (12, 11), (0, 0)))
    brain /= brain.max()
    outside_mm = 2 * ndimage.distance_transform_edt(brain[::2, ::2, ::2] == 0)
    outside_mm = outside_mm.repeat(2, 0).repeat(2, 1).repeat(2, 2)[tuple(map(slice, brain.shape))]
    values = np.interp(brain, [0, 0.3, 0.68, 0.9], [0, *levels]) + scalp * ((outside_mm > 6) & (outside_mm < 13))
    values = ndimage.uniform_filter(values, step)[::step, ::step, ::step]
    values = values * np.linspace(0.8, 1.2, values.shape[1])[:, None] + 0.01 * noise(values.shape)
    header = from_matvec(Rotation.from_euler("x", degrees, degrees=True).as_matrix(), (degrees, -degrees, 0))
    affine = header @ template.affine @ from_matvec(step * np.eye(3), (0, -12, -24))
    return mg.Volume(np.abs(1000 * values).astype(np.float32), affine)


def _for_ants(ants: object, volume: mg.Volume) -> object:
    lps = np.diag([-1, -1, 1, 1]) @ volume.affine
    spacing = volume.spacing_mm[::-1]
    return ants.from_numpy(volume.data.T.copy(), tuple(lps[:3, 3]), tuple(spacing), lps[:3, :3] / spacing)


def run(device: str, quick: bool) -> list[Row]:
    step = 2 if quick else 1
    t1 = _head([0.2, 0.6, 0.9], 1.0, step, 10)
    t2 = _head([1.0, 0.6, 0.4], 0.5, 2, -15)
    epi = _head([1.0, 0.8, 0.65], 0.1, 3, -15)
    ants = peer("ants")
    rows = []
    for name, moving in ("T2 at 2 mm", t2), ("EPI at 3 mm with the boundary fit", epi):
        row: Row = {"job": f"`register.align`, rigid with the search, {name}, to a T1 head at {step} mm"}
        row |= measure(partial(mg.register.align, moving, t1, model="rigid", device=device), repeats=3)
        if ants is not None:
            job = partial(ants.registration, _for_ants(ants, t1), _for_ants(ants, moving), "Rigid")
            row |= {"peer": "ANTs", "peer_seconds": seconds(job)}
        rows.append(row)
    row = {"job": f"`register.align`, a raw T1 head at {step} mm to MNI, with mask, bias and warp"}
    return [*rows, row | measure(partial(mg.register.align, t1, "mni", device=device), repeats=1 if quick else 3)]
