"""The denoising panel."""
