"""What a layer's file said about it, in words."""

import numpy as np
from napari.layers import Layer
from nibabel import aff2axcodes
from nibabel.nifti1 import intent_codes, xform_codes

from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.layers.from_layers import locate


def header_text(layer: Layer) -> str:
    """Axes are in the file's order. Nothing here tells who the patient is."""
    try:
        volume, place = locate(layer)
    except MedGPUError as error:
        return str(error)
    header = volume.header
    rows = {}
    rows["Size"] = " x ".join(map(str, volume.shape[::-1]))
    rows["Voxel"] = " x ".join(f"{size:.4g}" for size in volume.spacing_mm[::-1]) + " mm"
    rows["Type"] = volume.data.dtype.name
    if volume.tr is not None:
        rows["TR"] = f"{volume.tr:g} s"
    if times := volume.slice_times:
        rows["Slices"] = f"at {min(times):g} to {max(times):g} s"
    if volume.gradients is not None:
        rows["b"] = f"{volume.gradients.bvals.min():g} to {volume.gradients.bvals.max():g} s/mm²"
    if header.intent_code:
        parameters = ", ".join(f"{value:g}" for value in np.trim_zeros(header.intent_parameters, "b"))
        intent = intent_codes.label.get(header.intent_code, header.intent_code)
        rows["Intent"] = f"{intent} ({parameters})" if parameters else str(intent)
    affine = []
    if place.is_anatomical and header.has_orientation:
        rows["Axes"] = f"{''.join(aff2axcodes(volume.affine))}, tilted by {place.tilt_degrees:.1f}°"
        codes = header.sform_code, header.qform_code
        rows["sform"], rows["qform"] = (str(xform_codes.label.get(code, code)) for code in codes)
        numbers = np.round(volume.affine[:3], 3) + 0.0
        affine = ["Voxel to RAS mm:", *("{:6.3f} {:6.3f} {:6.3f} {:8.2f}".format(*line) for line in numbers)]
    else:
        rows["Axes"] = "unknown"
    return "\n".join([*(f"{name:<7}{text}" for name, text in rows.items()), *affine, *volume.notes])
