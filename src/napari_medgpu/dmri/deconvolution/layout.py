"""How the solvers lay out their voxels."""

LANES = 32
"""The voxels that the CPU solves side by side."""
