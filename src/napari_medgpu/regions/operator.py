"""`regions.measure`: its options and checks."""

import numpy as np

from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Record, Result
from napari_medgpu.core.types import Image, Images
from napari_medgpu.io import as_stack, as_volume


@operator("regions.measure", command="regions")
def measure(images: Images, labels: Image) -> Result:
    """Measure images in the regions of an atlas, labels or spheres.

    Parameters
    ----------
    images
        Maps or 4D scans.
    labels
        The regions, on the images' grid.
    """
    import pandas

    record = Record("regions.measure")
    stack = as_stack(images, "images")
    numbers = np.asarray(as_volume(labels).data_on_grid_of(stack))
    rows = [
        {"frame": frame, "label": int(label), "mean": float(mean)}
        for label in np.unique(numbers[numbers > 0])
        for frame, mean in enumerate(stack.gather(numbers == label).mean(axis=1))
    ]
    return record.result(stack, [], device="CPU", tables={"regions": pandas.DataFrame(rows)})
