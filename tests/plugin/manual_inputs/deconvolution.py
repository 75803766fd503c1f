"""Two bundles that cross."""

from support import fibres

import napari_medgpu as mg


def write_inputs():
    mg.save(fibres.scan(fibres.cross(), noise=5), "dwi.nii.gz")
