"""Constrained spherical deconvolution: responses, FODs and their peaks."""
