"""`medgpu randomise`: the group test under the flags and file names of FSL's randomise."""

from napari_medgpu.cli.randomise.flags import CONTEXT, randomise

__all__ = ["CONTEXT", "randomise"]
