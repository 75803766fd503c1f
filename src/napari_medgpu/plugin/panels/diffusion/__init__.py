"""The diffusion panel and its parts."""
