"""`medgpu randomise`: the group test under the flags and file names of FSL's randomise."""

from napari_medgpu.cli.fsl.randomise.command import CONTEXT, randomise

__all__ = ["CONTEXT", "randomise"]
