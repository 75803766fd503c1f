"""The comparison of phases on the CPU. See phase.cu."""

from typing import Any

import numpy as np

from napari_medgpu.compute.jit import compiled


@compiled
def compare_phases(moved: Any, places: Any, strides: Any, reference: Any, taps: Any, out: Any) -> None:
    """For each volume, `out` gets three rows: the certainty, that times the difference in phase, and the strength."""
    radius = taps.shape[1] // 2
    for number in range(len(moved)):
        volume = moved[number]
        for response in range(len(places)):
            even = odd = np.float32(0)
            for tap in range(taps.shape[1]):
                value = volume[np.uint64(places[response] + (tap - radius) * strides[response])]
                even += taps[0, tap] * value
                odd += taps[1, tap] * value
            their_even = reference[0, response]
            their_odd = reference[1, response]
            real = their_even * even + their_odd * odd
            imaginary = their_odd * even - their_even * odd
            strength = np.sqrt(real * real + imaginary * imaginary)
            certainty = np.float32(0.5) * (strength + real)
            seen = np.isfinite(strength)
            out[number, 0, response] = certainty if seen else 0
            out[number, 1, response] = certainty * np.arctan2(imaginary, real) if seen else 0
            out[number, 2, response] = strength if seen else 0
