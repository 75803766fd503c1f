"""The voxels that streamlines pass through or end in."""
