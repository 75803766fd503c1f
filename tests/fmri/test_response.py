"""The regressors, against nilearn's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nilearn.glm.first_level import compute_regressor

from napari_medgpu.fmri.subject.response import regressors

EVENTS = st.tuples(st.floats(-40, 300), st.sampled_from([0, 0.01, 2, 15.5, 400]), st.floats(-2, 2))


@pytest.mark.filterwarnings("ignore:Some stimulus onsets")
@settings(max_examples=100)
@given(
    st.lists(EVENTS, min_size=1, max_size=6),
    st.sampled_from([0.4, 0.72, 2, 3]),
    st.integers(20, 150),
    st.sampled_from([0, 0.5]),
    st.sampled_from(["spm", "glover", "none", "spm + derivative", "glover + derivative"]),
)
def test_regressors_equal_nilearns(events, tr, volumes, start, model):
    events, times = np.array(events), tr * (start + np.arange(volumes))
    events[:, 2] = events[:, 2].round(2)
    expected = compute_regressor(events.T, None if model == "none" else model, times, min_onset=-30)[0]
    found = regressors(events, times, model.split()[0], derivative="+" in model, earliest=-30)
    np.testing.assert_allclose(found, expected, atol=1e-10)
