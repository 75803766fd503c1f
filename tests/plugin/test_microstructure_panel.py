"""The microstructure models and a noise map in the diffusion panel."""

import numpy as np
import pytest
from dmri import microstructure_truth as brute

import napari_medgpu as mg
from napari_medgpu.plugin.panels.diffusion.fits import compare
from napari_medgpu.plugin.panels.diffusion.panel import DiffusionPanel

TABLE = brute.protocol([500, 1000, 2000, 3000, 6000], 20, big_delta=0.022, small_delta=0.012)
AFFINE = np.diag([2.0, 2, 2, 1])


def test_each_model_runs_with_the_layers_timings_and_a_noise_map_as_its_script_does(qtbot, viewer):
    density, _ = brute.watson(np.full(8, 5), brute.even_axes(8))
    signals = brute.magnitudes(brute.smt(TABLE, np.full(8, 0.5), np.full(8, 2e-3), density), 0.02)
    scan = mg.show(mg.Volume(signals.T.reshape(-1, 2, 2, 2), AFFINE, gradients=TABLE, name="dwi"), viewer)[0]
    noise = mg.show(mg.Volume(np.linspace(0.01, 0.03, 8).reshape(2, 2, 2), AFFINE, name="noise"), viewer)[0]
    panel = DiffusionPanel(viewer)
    qtbot.addWidget(panel)
    panel.show()
    for model, name in (("free-water", "fiso"), ("smt", "intra"), ("sandi", "fsoma"), ("standard", "f_minus")):
        panel.choose(dwi=scan, model=model, sigma=noise, device="cpu")
        qtbot.waitUntil(lambda: not panel._describing.busy, timeout=240_000)
        panel.run()
        qtbot.waitUntil(lambda: not panel.busy, timeout=240_000)
        fit = panel.fits[-1]
        assert (fit.result.settings["model"], fit.result.settings["sigma"]) == (model, "noise")
        names = {"viewer": viewer}
        exec(panel.script(), names)
        np.testing.assert_array_equal(names["result"][name].data, fit.result[name].data)
    assert fit.at((1, 0, 1))["f_samples"].mean() == pytest.approx(fit.result["f"].data[1, 0, 1], abs=1e-6)
    with pytest.raises(mg.MedGPUError, match="is of volumes, and fit 2 of shell means"):
        compare(panel.fits[0], panel.fits[1])
