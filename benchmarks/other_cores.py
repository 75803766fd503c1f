"""As `cores`, for the operators that are not among its jobs."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from benchmarks import anatomy, deconvolution, deformable, distortion, lighting, preprocessing, regions, transforms
from benchmarks.cores import Job, compared
from benchmarks.timing import Row, brain_mask, noise
from benchmarks.tissues import noisy_t1

_VOXELS = 230_000
_2_MM = np.diag([2.0, 2, 2, 1])


def _of_images() -> Iterator[Job]:
    head, inside = anatomy.head(1)
    yield "`anatomy.brain_mask`, a 1 mm head", partial(mg.anatomy.brain_mask, head)
    yield "`anatomy.correct_bias`, the same", partial(mg.anatomy.correct_bias, head, mask=inside)

    brain, warp = transforms.brain_and_warp(1)
    yield "`register.apply`, a warp at 1 mm, cubic", partial(mg.register.apply, brain, warp, interpolation="cubic")
    yield "`register.jacobian`, the same", partial(mg.register.jacobian, brain, warp)
    tilt = np.eye(4)
    tilt[:3, :3] = Rotation.from_euler("x", 17, degrees=True).as_matrix()
    tilted = mg.Volume(brain.data, tilt @ brain.affine)
    yield "`filters.resample` at 1 mm, cubic", partial(mg.filters.resample, tilted, brain, interpolation="cubic")

    scan, options = distortion.reversed_pair()
    yield "`register.unwarp`, a reversed pair, 104x104x72", partial(mg.register.unwarp, scan, **options)
    follow = partial(mg.register.follow, *deformable.gated_scan((112, 128, 128), 10), frame=0)
    yield "`register.follow`, 128x128x112x10", follow

    convolve = partial(mg.filters.convolve, noise((20, 64, 128, 128)), noise((4, 7, 7, 7, 7)))
    yield "`filters.convolve`, 128x128x64x20, 4 kernels of 7^4", convolve
    light = partial(mg.render.light, lighting.mni_template(), lighting.smooth_activity(), threshold=2.3)
    yield "`render.light`, the 1 mm MNI template, 1024x1024", light


def _of_runs() -> Iterator[Job]:
    still = preprocessing.head_at((22, 64, 64), (6, 3.75, 3.75))
    run = preprocessing.moving_run(still, preprocessing.known_motion(20, 2), 200)
    yield "`fmri.preprocess`, 64x64x22x200", partial(mg.fmri.preprocess, run, slice_order="interleaved")

    labels = regions.parcels()
    run = mg.Volume(noise((200, *labels.shape)) + 1000, _2_MM, tr=2)
    yield "`filters.smooth`, 91x109x91x200", partial(mg.filters.smooth, run, 6)
    yield "`regions.measure`, the same in 200 regions", partial(mg.regions.measure, run, mg.Volume(labels, _2_MM))
    few_rounds = {"mask": brain_mask(_VOXELS), "max_iter": 10, "tol": 0}
    yield "`cluster.parcels`, the same, k = 200, 10 iterations", partial(mg.cluster.parcels, run, 200, **few_rounds)
    yield "`cluster.compress`, the same, k = 8, 10 iterations", partial(mg.cluster.compress, run, 8, **few_rounds)


def _of_clusters() -> Iterator[Job]:
    yield "`cluster.tissues`, the 1 mm MNI T1", partial(mg.cluster.tissues, noisy_t1()[0])
    axes = noise((3, 91, 109, 91))
    yield (
        "`cluster.directions`, 91x109x91, k = 16, 50 iterations",
        partial(mg.cluster.directions, axes, 16, max_iter=50),
    )
    points = noise((16, 64, 128, 128))
    yield "`cluster.sweep`, 1,048,576 x 16, 10 iterations", partial(mg.cluster.sweep, points, max_iter=10)
    fitted = mg.cluster.kmeans(points, 1024, max_iter=1, device="cpu")
    yield "`cluster.predict`, the same, k = 1024", partial(mg.cluster.predict, points, fitted)


def _of_diffusion() -> Iterator[Job]:
    scan, inside = deconvolution.brain(_VOXELS, {0: 6, 1000: 32, 2000: 64})
    yield "`denoise.noise_map`, 91x109x91x102", partial(mg.denoise.noise_map, scan)
    yield "`dmri.fit` kurtosis, 230,000 x 102", partial(mg.dmri.fit, scan, "kurtosis", mask=inside, noise="rician")

    tensor = mg.dmri.fit(scan, "tensor", mask=inside, device="cpu")
    tracks = mg.tracts.track(tensor, inside, mask=inside, count=500_000, device="cpu")
    labels = scan.map_of(regions.parcels(), "labels")
    yield "`tracts.density` of 500,000 seeds", partial(mg.tracts.density, tracks, like=scan)
    yield "`tracts.connectome`, the same", partial(mg.tracts.connectome, tracks, labels)
    yield "`tracts.measure`, the same", partial(mg.tracts.measure, tracks, tensor["fa"])
    yield "`tracts.profile`, the same", partial(mg.tracts.profile, tracks, tensor["fa"])


def run(device: str, quick: bool) -> Iterator[Row]:
    return compared(chain(_of_images(), _of_runs(), _of_clusters(), _of_diffusion()), quick)
