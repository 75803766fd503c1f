"""The flags of bedpostx, as they were given."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Flags:
    folder: Path
    sticks: int
    weight: float
    burn_in: int
    jumps: int
    every: int
    model: int
    deviations: bool
    rician: bool
    floor: bool
    floor_ard: bool
    no_ard: bool
    all_ard: bool
    ratio_mean: float
    ratio_sd: float
    b_scaling: bool | None
    match_gains: bool
    gradient_check: Literal["refuse", "correct", "skip"]
    seed: int
    device: str
    workers: int | None
    scheduler: str | None
