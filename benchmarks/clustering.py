"""k-means on structureless data, where many points change cluster in every iteration."""

import statistics
from collections.abc import Callable

from threadpoolctl import threadpool_limits

import napari_medgpu as mg
from benchmarks.timing import Row, measure, noise, peer, seconds

FEATURES, K = 16, 128
FEW, MANY = 2, 22


def _per_iteration(fit: Callable[[int], object], repeats: int = 5) -> float:
    """From the difference between a longer and a shorter fit, which leaves out what is done once."""
    fit(FEW)
    few, many = (statistics.median(seconds(lambda n=n: fit(n)) for _ in range(repeats)) for n in (FEW, MANY))
    return (many - few) / (MANY - FEW)


def run(device: str, quick: bool) -> list[Row]:
    image = noise((FEATURES, 16 if quick else 256, 256, 256))
    points = image.reshape(FEATURES, -1).T
    start, size = points[:K].copy(), f"{len(points):,} x {FEATURES}, k = {K}"

    whole: Row = {"job": f"`cluster.kmeans`, {size}: seeding and 20 iterations"}
    whole |= measure(lambda: mg.cluster.kmeans(image, K, max_iter=20, tol=0, device=device), repeats=3)
    if sklearn := peer("sklearn.cluster"):
        some = points[: 1 << 18].copy()
        with threadpool_limits(1):
            time = seconds(lambda: sklearn.KMeans(K, n_init=1, max_iter=20, tol=0, random_state=0).fit(some))
        whole |= {"peer": "scikit-learn, one core", "peer_seconds": time * len(points) / len(some)}
        whole["note"] = f"peer scaled up from {len(some):,} points"

    resident = image
    if device != "cpu":
        import cupy

        resident = cupy.asarray(image)
    step: Row = {"job": f"`cluster.kmeans`, {size}: one iteration, data on the device"}
    step["seconds"] = _per_iteration(
        lambda n: mg.cluster.kmeans(resident, K, init=start, max_iter=n, tol=0, device=device)
    )
    step["note"] = f"mean of iterations {FEW + 1} to {MANY}"
    if device != "cpu" and (flash := peer("flash_kmeans.kmeans_triton_impl")):
        import torch

        x = torch.as_tensor(resident.reshape(FEATURES, -1).T.copy(order="C"), device=device)[None]

        def flash_fit(iterations: int) -> None:
            flash.batch_kmeans_Euclid(x, K, max_iters=iterations, tol=0.0, init_centroids=x[:, :K].clone())
            torch.cuda.synchronize()

        step |= {"peer": "flash-kmeans (TF32), same GPU", "peer_seconds": _per_iteration(flash_fit)}
    return [whole, step]
