"""Many subjects, GPUs or machines, through dask.distributed."""
