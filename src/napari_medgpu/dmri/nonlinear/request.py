"""What a user asks of the fit of a generated model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from napari_medgpu.dmri.solvers import mcmc


@dataclass(frozen=True)
class Request:
    """The options of `fit` that only generated models have."""

    constants: Mapping[str, Any]
    fixed: Mapping[str, Any]
    bounds: Mapping[str, Any]
    start: Mapping[str, Any]
    priors: Mapping[str, Any]
    search: tuple[str, ...]
    chain: mcmc.Chain | None
    keep: tuple[str, ...]
    has_sigma: bool
    """Whether the noise level is a map even without a sampler. It is, unless Gaussian noise was asked for."""
    force: bool
