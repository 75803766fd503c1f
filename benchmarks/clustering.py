"""k-means beside flash-kmeans and scikit-learn. Noise is the hard case, in which points keep changing cluster."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import napari_medgpu as mg
from benchmarks.timing import Row, measure, noise, peer, seconds
from napari_medgpu import compute
from napari_medgpu.compute import Array

FEW, MANY = 2, 22
SHAPES = ((1 << 24, 16, 128), (230_000, 1200, 400), (1 << 20, 128, 1024))
KINDS = ("noise", "20 blobs")


def image_of(kind: str, count: int, features: int) -> np.ndarray:
    """Blobs of unit noise about means that are themselves unit noise, so that each holds several clusters."""
    values = noise((features, count))
    if kind != "noise":
        rng = np.random.default_rng(features + 1)
        blobs = rng.integers(20, size=count)
        for row in values:
            row += rng.standard_normal(20, np.float32)[blobs]
    return values[:, None, None]


def per_iteration(fit: Callable[[int], object], repeats: int = 5) -> float:
    """From the difference between a longer and a shorter fit, which leaves out what is done once."""
    fit(FEW)
    few, many = (statistics.median(seconds(lambda n=n: fit(n)) for _ in range(repeats)) for n in (FEW, MANY))
    return (many - few) / (MANY - FEW)


def iteration(resident: Array, k: int, device: str, repeats: int = 5, **options: object) -> float:
    start = compute.to_host(resident[:, 0, 0, :k].T)
    fit = partial(mg.cluster.kmeans, resident, k, init=start, tol=0, device=device, **options)
    return per_iteration(lambda n: fit(max_iter=n), repeats)


def run(device: str, quick: bool) -> Iterator[Row]:
    yield from on_the_cpu(quick) if device == "cpu" else beside_flash(device)
    count = 1 << (18 if quick or device == "cpu" else 24)
    image = compute.choose(device).backend.upload(image_of("noise", count, 3))
    tree, brute = (
        iteration(image, 4096, device, 1 if device == "cpu" else 3, assignment=way)
        for way in ("kd-tree", "brute-force")
    )
    job = f"`cluster.kmeans`, {count:,} x 3, k = 4096: one iteration by the kd-tree"
    yield {"job": job, "seconds": tree, "peer": "our brute force", "peer_seconds": brute}

    image = image_of("noise", count := 23_000 if quick else 230_000, 200)
    fit = partial(mg.cluster.kmeans, image, 32, metric="subspace", components=8, max_iter=20, tol=0, device=device)
    row = measure(fit, 1 if device == "cpu" else 3) | {"note": f"{fit().summary['iterations']} iterations"}
    yield {"job": f"clustered PCA, {count:,} x 200, k = 32, 8 components"} | row


def beside_flash(device: str) -> Iterator[Row]:
    import cupy

    for count, features, k in SHAPES:
        for kind in KINDS:
            image, size = image_of(kind, count, features), f"`cluster.kmeans`, {count:,} x {features}, k = {k}, {kind}"
            resident = cupy.asarray(image)
            row: Row = {"job": f"{size}: one iteration", "seconds": iteration(resident, k, device)}
            if peer("flash_kmeans.kmeans_triton_impl"):
                row |= {"peer": "flash-kmeans, float32", "peer_seconds": _flash(resident, k, device)}
            yield row
            fit = partial(mg.cluster.kmeans, image, k, max_iter=100, tol=0, device=device)
            yield {"job": f"{size}: a whole fit", "note": f"{fit().summary['iterations']} iterations"} | measure(fit, 3)


def _flash(resident: Array, k: int, device: str) -> float:
    import torch
    from flash_kmeans.kmeans_triton_impl import batch_kmeans_Euclid

    x = torch.as_tensor(resident[:, 0, 0].T.copy(order="C"), device=device)[None]

    def fit(iterations: int) -> None:
        batch_kmeans_Euclid(x, k, max_iters=iterations, tol=0.0, init_centroids=x[:, :k].clone())
        torch.cuda.synchronize()

    return per_iteration(fit)


def on_the_cpu(quick: bool) -> Iterator[Row]:
    """Whole fits with each side's defaults, on as many threads as we use."""
    for count, features, k in ((1 << 20, 16, 128), (200_000, 200, 100)):
        for kind in KINDS:
            yield whole_fit(kind, count // (8 if quick else 1), features, k)


def whole_fit(kind: str, count: int, features: int, k: int) -> Row:
    image = image_of(kind, count, features)
    mg.cluster.kmeans(image[..., :1000], k, max_iter=1, device="cpu")
    ours = mg.cluster.kmeans(image, k, device="cpu")
    row: Row = {"job": f"`cluster.kmeans`, {count:,} x {features}, k = {k}, {kind}", "seconds": ours.seconds}
    if sklearn := peer("sklearn.cluster"):
        theirs, points = sklearn.KMeans(k, n_init=1, random_state=0), image[:, 0, 0].T.copy()
        with threadpool_limits(compute.thread_count()):
            row |= {"peer": "scikit-learn", "peer_seconds": seconds(lambda: theirs.fit(points))}
        ratio = ours.summary["squared_error"] / theirs.inertia_
        row["note"] = (
            f"{ours.summary['iterations']} and {theirs.n_iter_} iterations; error {ratio:.4f} times the peer's"
        )
    return row
