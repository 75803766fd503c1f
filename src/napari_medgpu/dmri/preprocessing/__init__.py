"""Correcting a diffusion scan: noise, ringing, motion, eddy currents, dropped slices, distortion and bias."""
