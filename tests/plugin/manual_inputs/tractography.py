"""Two bundles that cross, a plane on the right, and labels at the ends."""

from support import fibres

import napari_medgpu as mg


def write_inputs():
    x, y, _ = fibres.positions()
    mg.save(fibres.scan(fibres.cross(), (1500,), noise=5), "dwi.nii.gz")
    mg.save(mg.Volume(1 * (x == 18), fibres.AFFINE), "right.nii.gz")
    mg.save(mg.Volume(1 * (x < -17) + 2 * (x > 17) + 3 * (y > 11) * (abs(x) < 9), fibres.AFFINE), "atlas.nii.gz")
