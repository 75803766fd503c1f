"""Denoising a diffusion scan, and mapping its noise, by the principal components of small blocks of voxels."""
