"""Correcting the distortion of echo-planar images along their phase-encoding axis."""
