"""`fmri.group_test`: permutation inference over subjects."""

import math
from collections.abc import Sequence

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Backend, Progress, ProgressCallback, spans
from napari_medgpu.errors import MedGPUError, check_count
from napari_medgpu.fmri.inference import ALPHA, corrected_p, critical_value
from napari_medgpu.fmri.peaks import find_peaks
from napari_medgpu.fmri.shuffles import SignFlips
from napari_medgpu.io import ImageLike, as_mask, as_stack
from napari_medgpu.result import Map, Record, Result

MOST_PERMUTATIONS = 10_000_000
_BYTES_PER_VALUE = 40  # the values, their float32 unit vectors, and float64 temporaries
_MOST_VALUES = {True: 1 << 26, False: 1 << 20}  # in one tile of voxels, on a GPU and on the CPU
_MOST_SCRATCH = 1 << 30


def group_test(
    maps: ImageLike | Sequence[ImageLike],
    *,
    mask: ImageLike | None = None,
    n_permutations: int = 5000,
    two_sided: bool = False,
    seed: int = 0,
    device: str = "auto",
    progress: ProgressCallback | None = None,
) -> Result:
    """Test in each voxel whether the subjects' mean is above zero, with family-wise error control.

    The null distribution is that of the largest t over all voxels when the subjects' signs are flipped at random. It
    assumes only that subjects are independent and that their errors are symmetric about zero.

    Parameters
    ----------
    maps : a 4D image, or a list of 3D ones
        One effect or contrast map for each subject.
    mask : image, optional
        The voxels to test. Those that are NaN in any subject, or equal in all, are always left out.
    n_permutations : int
        Shuffles, the unshuffled data included. If there are no more than this, all are used.
    two_sided : bool
        Test for means above or below zero.
    seed : int
        The same seed gives the same shuffles on any device.
    device : "auto", "cpu", "cuda" or "cuda:N"
        Where to compute.
    progress : callable, optional
        Called as ``progress(done, total)``; it may raise to cancel.

    Returns
    -------
    Result
        The maps ``t``, ``p_fwe`` (1 where untested) and ``effect`` (the mean), and the table ``null``.

    References
    ----------
    Nichols and Holmes 2002, doi 10.1002/hbm.1058.

    Examples
    --------
    >>> maps = np.random.default_rng(0).normal(size=(12, 8, 8, 8))
    >>> maps[:, 4, 4, 4] += 4
    >>> result = group_test(maps, device="cpu")
    >>> np.argwhere(result["p_fwe"].data <= 0.05).tolist()
    [[4, 4, 4]]
    """
    import pandas

    record = Record("fmri.group_test")
    n_permutations = check_count("n_permutations", n_permutations, most=MOST_PERMUTATIONS)
    seed, two_sided = check_count("seed", seed, least=0), bool(two_sided)
    volume = as_stack(maps, "maps")
    volume.require_frames(2, "a group test", "Give one map for each subject.")
    inside = as_mask(mask, volume)
    flips = SignFlips(volume.n_frames, n_permutations, seed)

    with compute.on(device) as backend:
        values = volume.gather(inside, np.result_type(volume.data.dtype, np.float32))
        effect, t, maxima = _test(backend, values, flips, two_sided, progress)

    tested = ~np.isnan(t)
    if not tested.any():
        raise MedGPUError(f"No voxel of {volume.name} can be tested: each is NaN or constant. Check the maps and mask.")
    if inside is not None and not tested.all():
        record.warn(f"{(~tested).sum():,} masked voxels were left out: NaN in some subject, or equal in all.")
    strength = np.abs(t[tested]) if two_sided else t[tested]
    p = np.ones(len(t), np.float32)
    p[tested] = corrected_p(strength, maxima)
    critical = critical_value(maxima)
    smallest_p = (2 if two_sided and flips.exhaustive else 1) / len(flips)
    if smallest_p > ALPHA:
        cause = f"{volume.n_frames} subjects allow only" if flips.exhaustive else "There are only"
        record.warn(f"{cause} {len(flips)} shuffles, so no p value can be below {smallest_p:.3g}.")
    threshold = None if smallest_p > ALPHA else float(np.nextafter(np.float32(critical), np.float32(np.inf)))

    t_map, effect_map = (
        volume.scatter(np.where(tested, row, 0).astype(np.float32), inside, name)
        for name, row in (("t", t), ("effect", effect))
    )
    return record.result(
        volume,
        [
            Map(t_map, "statistic", "One-sample t", threshold=threshold, two_sided=two_sided, primary=True),
            Map(volume.scatter(p, inside, "p_fwe", outside=1), "p", "Family-wise corrected p", threshold=ALPHA),
            Map(effect_map, "scalar", "The mean over subjects"),
        ],
        tables={"null": pandas.DataFrame({"max_t": maxima})},
        device=backend.description,
        settings={"n_permutations": n_permutations, "two_sided": two_sided, "seed": seed},
        summary={
            "subjects": volume.n_frames,
            "voxels": int(tested.sum()),
            "shuffles": len(flips),
            "exhaustive": flips.exhaustive,
            "peak_t": float(t[tested][strength.argmax()]),
            "critical_t": critical,
            "significant_voxels": int((p <= np.float32(ALPHA)).sum()),
        },
    )


def _test(
    backend: Backend, values: Array, flips: SignFlips, two_sided: bool, callback: ProgressCallback | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each voxel's mean and t (NaN if it cannot be tested), and each shuffle's largest t.

    With a voxel's values scaled to length 1, its t rises with their sum. So float32 products find where each shuffle
    peaks, and only that voxel's t is worked out, in float64 like the observed one.
    """
    xp, (subjects, voxels) = backend.xp, values.shape
    scratch = min(_MOST_SCRATCH, backend.budget // 3)
    most = max(1, _MOST_VALUES[backend.is_gpu] // subjects)
    tiles = spans(voxels, backend.how_many_fit(subjects * _BYTES_PER_VALUE, reserved=scratch, most=most))
    progress = Progress(callback, len(flips) * voxels // 1000)
    effect, t = np.full((2, voxels), np.nan)
    maxima = np.full(len(flips), -np.inf)

    for tile in tiles:
        data = backend.upload(values[:, tile])
        testable = xp.flatnonzero(xp.isfinite(data).all(axis=0) & (data != data[0]).any(axis=0))
        if len(testable) == 0:
            continue
        data = data.take(testable, axis=1).astype(np.float64)
        unit = (data / xp.sqrt((data * data).sum(axis=0))).astype(np.float32)
        observed = _t(data)
        place = tile.start + backend.download(testable)
        effect[place], t[place] = backend.download(data.mean(axis=0)), backend.download(observed)
        # Float32 cannot rank very large t values, which only the unshuffled data and their mirror image have.
        observed_peak = data[:, [int((abs(observed) if two_sided else observed).argmax())]]
        for part, signs in flips:
            signs = backend.upload(signs)
            peaks = find_peaks(backend, signs, unit, two_sided, scratch)
            candidates = xp.stack([_t(signs.T * data.take(peaks, axis=1)), _t(signs.T * observed_peak)])
            best = backend.download((abs(candidates) if two_sided else candidates).max(axis=0))
            maxima[part] = np.maximum(maxima[part], best)
            progress.advance(len(signs) * (tile.stop - tile.start) // 1000)
    progress.finish()
    return effect, t, maxima


def _t(columns: Array) -> Array:
    """The one-sample t of each column. One that a flip has made constant gets a huge finite value."""
    xp, n = compute.array_module(columns), len(columns)
    mean = columns.mean(axis=0)
    error = xp.sqrt(((columns - mean) ** 2).sum(axis=0)) / math.sqrt(n * (n - 1))
    return mean / xp.maximum(error, 1e-15 * abs(mean))
