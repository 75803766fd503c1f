"""`medgpu bedpostx`: ball and sticks by MCMC, under the flags and file names of FSL's bedpostx."""

from napari_medgpu.cli.fsl.bedpostx.command import bedpostx

__all__ = ["bedpostx"]
