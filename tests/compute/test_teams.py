"""One job over several real worker processes gives the result of one device. On a GPU, two workers share the card."""

import os
import signal
import time
from functools import partial

import dask.array
import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import napari_medgpu as mg
from napari_medgpu import compute
from napari_medgpu.cli import main
from napari_medgpu.compute import devices
from napari_medgpu.compute import executor as teams

RNG = partial(np.random.default_rng, 0)


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def shared(request):
    """The options for one device, and for two workers on it."""
    if request.param == "gpu" and devices.gpu_obstacle(0):
        pytest.skip("needs a GPU")
    device = "cpu" if request.param == "cpu" else "cuda"
    with mg.connect(device=device, workers=2) as client:
        yield {"device": device}, {"device": device, "client": client}


def assert_same(one, several):
    assert several.device.startswith(f"2 x {one.device[:3]}")
    assert list(one) == list(several) and one.warnings == several.warnings and one.settings == several.settings
    for name in one:
        np.testing.assert_array_equal(several[name].data, one[name].data, err_msg=name)
    for name, table in one.tables.items():
        assert_frame_equal(several.tables[name], table, rtol=1e-5, obj=name)  # a matrix product rounds by its shape
    assert dict(several.summary) == {
        name: pytest.approx(value, rel=1e-5) if isinstance(value, float) else value
        for name, value in one.summary.items()
    }


@pytest.mark.parametrize(
    ("subjects", "options"),
    [
        (16, {"n_permutations": 4501, "two_sided": True}),  # a share ends inside a block of draws
        (16, {"n_permutations": 101, "inference": ("extent", "mass", "tfce")}),
        (8, {"design": np.eye(2).repeat(4, axis=0), "contrasts": [[1, -1], [-1, 1]]}),  # exhaustive
        (7, {"two_sided": True}),  # the last shuffle ties with the first
    ],
)
def test_a_group_test_is_split_by_shuffles(shared, subjects, options):
    maps = RNG().normal(0.4, 1, (subjects, 6, 7, 8))
    assert_same(*(mg.fmri.group_test(maps, **options, **where) for where in shared))


@pytest.mark.parametrize("options", [{"inference": ("mass", "tfce")}, {"statistic": "rcca"}, {"noise_model": "ar"}])
def test_a_subject_test_is_split_by_permutations(shared, options):
    runs = [mg.Volume(run, np.diag([3, 3, 3, 1]), tr=2) for run in RNG().normal(100, 1, (2, 60, 4, 8, 9))]
    test = partial(mg.fmri.subject_test, runs, ["rest 20, task 20"] * 2, n_permutations=75, **options)
    assert_same(*(test(**where) for where in shared))


def test_a_fit_is_split_by_voxels_with_their_own_fixed_values_and_draws(shared, monkeypatch):
    bvecs = RNG().normal(size=(31, 3))
    table = mg.dmri.Gradients([0] + [1000] * 30, bvecs / np.linalg.norm(bvecs, axis=1, keepdims=True))
    signal = np.exp(-table.bvals * (table.bvecs**2 @ [1.7e-3, 0.3e-3, 0.3e-3]))
    dwi = signal[:, None, None, None] + RNG().normal(0, 0.02, (31, 2, 3, 5))
    options = {"gradients": table, "mask": RNG().random((2, 3, 5)) < 0.8}
    assert_same(*(mg.dmri.fit(dwi, "tensor", **options, **where) for where in shared))
    monkeypatch.setattr(teams, "_MOST_BYTES", 500)  # several parts for each worker
    options |= {"fixed": {"d": RNG().uniform(1e-3, 2e-3, (2, 3, 5))}, "sticks": 1, "keep": "samples"}
    options |= {"sampler": "mcmc", "burn_in": 50, "length": 50, "thin": 5}
    assert_same(*(mg.dmri.fit(dwi, "ball-sticks", **options, **where) for where in shared))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 90, 12, 14), {"fourth_axis": "cyclic", "refine": True, "varying": True}),
        ((6, 10, 12, 80), {"fourth_axis": "channels", "noise": "rician"}),
        ((5, 9, 20, 20), {"dimensions": 3}),
        ((100, 30), {"mask": np.arange(3000).reshape(100, 30) % 7 > 0}),
    ],
)
def test_denoising_is_split_by_slabs(shared, shape, options):
    image = (RNG().normal(100, 5, shape) + 30 * (np.indices(shape).sum(axis=0) % 16 < 8)).astype(np.float32)
    image.flat[image.size // 2] = np.nan
    one = mg.denoise.adaptive(image, **options, **shared[0])
    with pytest.warns(mg.MedGPUWarning, match="1 voxels"):
        several = mg.denoise.adaptive(dask.array.from_array(image, chunks=16), **options, **shared[1])
    assert np.nanstd(one - image) > 2
    np.testing.assert_allclose(several.compute(), one, rtol=1e-6)


def test_a_workers_refusal_reaches_the_caller_as_it_is(shared):
    counts = RNG().poisson(5, (90, 30)).astype(np.float32)
    counts[-1, -1] = -1
    with pytest.raises(mg.MedGPUError, match="negative values"):
        mg.denoise.adaptive(counts, noise="poisson", **shared[1])


def test_progress_is_reported_and_cancelling_stops_the_workers(shared):
    maps, seen = RNG().normal(size=(40, 20, 20, 20)), []

    def cancel(done, total):
        seen.append(done)
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):  # left to run, it would outlast the suite's limit for a test
        mg.fmri.group_test(maps, n_permutations=10_000_000, inference="tfce", progress=cancel, **shared[1])
    assert 0 < seen[-1] < 5_000_000
    seen.clear()
    mg.fmri.group_test(maps, n_permutations=300, progress=lambda *counts: seen.append(counts), **shared[1])
    assert seen == sorted(seen) and seen[-1] == (300, 300)


def test_the_part_of_a_killed_worker_is_done_again(shared):
    maps, client = RNG().normal(size=(20, 10, 10, 10)), shared[1]["client"]
    count = 250_000 if shared[0]["device"] == "cpu" else 1_500_000  # some seconds' work
    test = partial(mg.fmri.group_test, maps, n_permutations=count, inference="mass", cluster_threshold=2)
    victims = [min(client.run(os.getpid).values())]

    def kill(done, total):
        if 0 < done < total / 2 and victims:
            os.kill(victims.pop(), signal.SIGTERM if os.name == "nt" else signal.SIGKILL)

    several = test(progress=kill, **shared[1])
    assert not victims
    assert_frame_equal(several.tables["null"], test(**shared[0]).tables["null"], rtol=1e-5)
    while len(client.nthreads()) < 2:
        time.sleep(0.1)


@pytest.mark.parametrize(("count", "size", "n_bytes"), [(10, 3, 0), (2, 5, 0), (1000, 2, 5 << 30)])
def test_shares_are_even_cover_everything_and_are_small_enough_to_send(count, size, n_bytes):
    team = teams.Executor(compute.Backend())
    team.size, team.is_remote = size, True
    shares = [range(count)[share] for share in team.split(count, n_bytes)]
    lengths = [len(share) for share in shares]
    assert [item for share in shares for item in share] == list(range(count)) and len(shares) >= min(count, size)
    assert 0 < min(lengths) >= max(lengths) - 1
    assert n_bytes * max(lengths) / count <= 1 << 30


def test_what_is_no_usable_client_is_refused(shared):
    maps = RNG().normal(size=(6, 3, 3, 3))
    with pytest.raises(mg.MedGPUError, match=r"must be a Dask client.*not str"):
        mg.fmri.group_test(maps, client="tcp://127.0.0.1:1")
    with pytest.raises(mg.MedGPUError, match="first GPU that it sees"):
        mg.fmri.group_test(maps, device="cuda:1", client=shared[1]["client"])


def test_a_command_joins_a_scheduler_or_starts_workers(shared, tmp_path, capsys):
    mg.save(RNG().normal(1, 1, (12, 5, 6, 7)), tmp_path / "maps.nii")
    ways = {"alone": [], "joined": ["--scheduler", shared[1]["client"].scheduler.address], "new": ["--workers", "2"]}
    for name, flags in ways.items():
        with pytest.raises(SystemExit, match="0"):
            main(
                [
                    "group",
                    str(tmp_path / "maps.nii"),
                    "-o",
                    str(tmp_path / name),
                    "--device",
                    shared[0]["device"],
                    *flags,
                ]
            )
        assert (" on 2 x " in capsys.readouterr().out) == bool(flags)
    assert len({(tmp_path / name / "null.tsv").read_text() for name in ways}) == 1
