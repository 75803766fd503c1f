"""The panels that deconvolve a scan, track fibres, and measure the streamlines."""
