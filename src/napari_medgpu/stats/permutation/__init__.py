"""Shuffles, and the null distributions of voxels, clusters and TFCE."""
