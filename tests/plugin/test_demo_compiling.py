"""The second process of a first demo."""

import subprocess

import pytest
import threadpoolctl

from napari_medgpu import samples
from napari_medgpu.plugin import demo, demo_compiling


def test_it_runs_until_a_demo_has_ended_well_and_never_outlives_one(tmp_path, monkeypatch):
    started = []

    class Noted(subprocess.Popen):
        def __enter__(self):
            started.append(self)
            return self

    monkeypatch.setenv("MEDGPU_THREADS", "2")
    monkeypatch.setattr(subprocess, "Popen", Noted)
    monkeypatch.setattr(demo_compiling, "cache_folder", lambda: tmp_path)
    jobs = [("filters.smooth", {"fwhm": 9})]
    with pytest.raises(KeyboardInterrupt), demo_compiling.compiling_ahead(jobs, "cpu"):
        raise KeyboardInterrupt
    assert started[0].returncode not in (None, 0)
    with demo_compiling.compiling_ahead(jobs, "cpu"):
        assert started[1].wait() == 0
    with demo_compiling.compiling_ahead(jobs, "cpu"):
        assert len(started) == 2


def test_samples_are_made_without_blas_threads_which_would_hang_qts_fork(monkeypatch):
    monkeypatch.setattr(
        samples,
        "brain",
        lambda: {own["num_threads"] for own in threadpoolctl.ThreadpoolController().select(user_api="blas").info()},
    )
    with demo._making_samples(demo._DEMOS["cluster"]) as made:
        assert 1 in made["brain"].result()
