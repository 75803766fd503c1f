"""The flags of randomise, as they were given."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Flags:
    image: str
    root: str
    design: str | None
    contrasts: str | None
    f_tests: str | None
    blocks: str | None
    mask: str | None
    one_sample: bool
    demean: bool
    n_permutations: int
    voxelwise: bool
    tfce: bool
    tfce_2d: bool
    t_extent: float | None
    t_mass: float | None
    f_extent: float | None
    f_mass: float | None
    variance_sigma: float
    raw: bool
    uncorrected: bool
    null_text: bool
    shuffles_text: bool
    count_only: bool
    seed: int
    f_only: bool
    whole_blocks: bool
    tfce_height: float | None
    tfce_extent: float | None
    tfce_connectivity: float | None
    tfce_step: float | None
    glm_output: bool
    keep_constant: bool
    quiet: bool
    device: str
    workers: int | None
    scheduler: str | None
