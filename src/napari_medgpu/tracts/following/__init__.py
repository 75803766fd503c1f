"""Following fibres from seeds: the kernels, and the rules that they are given."""
