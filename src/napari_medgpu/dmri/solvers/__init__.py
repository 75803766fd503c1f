"""The per-voxel solvers, on both devices."""
