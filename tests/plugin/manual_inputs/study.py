"""The dataset of docs/study.md: four tiny runs as fMRIPrep leaves them, which need no preprocessing."""

from pathlib import Path

import numpy as np
import pandas

from napari_medgpu.io.tables.confounds import MOTION
from napari_medgpu.samples.study import write_image

VOLUMES = 60


def write_inputs():
    random = np.random.default_rng(0)
    brain = np.pad(np.ones((6, 8, 8)), 2)
    affine = np.diag([4.0, 4, 4, 1])
    events = pandas.DataFrame({"onset": [10, 40, 70, 100], "duration": 14, "trial_type": ["faces", "houses"] * 2})
    for number in range(1, 5):
        start = f"bids/sub-0{number}/func/sub-0{number}_task-look"
        in_template = f"{start}_space-MNI152NLin2009cAsym"
        bold = brain * random.normal(1000, 10, (VOLUMES, *brain.shape))
        write_image(Path(f"{in_template}_desc-preproc_bold.nii.gz"), bold, affine, {"RepetitionTime": 2.0})
        write_image(Path(f"{in_template}_desc-brain_mask.nii.gz"), brain, affine, {})
        motion = pandas.DataFrame(random.normal(0, 1e-4, (VOLUMES, 6)), columns=MOTION)
        motion.to_csv(f"{start}_desc-confounds_timeseries.tsv", sep="\t", index=False)
        events.to_csv(f"{start}_events.tsv", sep="\t", index=False)
