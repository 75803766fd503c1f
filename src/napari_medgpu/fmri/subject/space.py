"""The design's space, and what removing it does to the noise."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_medgpu.stats.glm import Model

LONGEST_LAG = 48


@dataclass(frozen=True, eq=False)
class Space:
    """An orthonormal basis of the design whose vectors' steps from frame to frame are orthogonal too.

    With D taking those steps within runs, AR(1) noise has the precision (1 - rho)^2 I + rho D'D, but for the ends of
    each run. In this basis the prewhitened fit is therefore diagonal for every rho.
    """

    basis: np.ndarray
    runs: Sequence[slice]
    roughness: np.ndarray
    """The squared length of each vector's steps."""
    second_differences: np.ndarray
    """D'D times the basis."""

    @classmethod
    def of(cls, model: Model, runs: Sequence[slice]) -> "Space":
        basis = np.hstack([model.tested, model.nuisance])
        second_differences = np.vstack(
            [-np.diff(np.diff(basis[run], axis=0), axis=0, prepend=0, append=0) for run in runs]
        )
        roughness, rotation = np.linalg.eigh(basis.T @ second_differences)
        return cls(basis @ rotation, runs, np.maximum(roughness, 0), second_differences @ rotation)

    def expected_lagged(self, run: slice, lag: int, longest: int = LONGEST_LAG) -> np.ndarray:
        """The mean of the residuals' sum of r[t] r[t + lag] over a run, as weights on the noise's autocovariances."""
        applied = np.zeros_like(self.basis)
        own = self.basis[run]
        length = run.stop - run.start
        applied[run][lag:] += own[: length - lag] / 2
        applied[run][: length - lag] += own[lag:] / 2
        return np.asarray((length - lag) * np.eye(1, longest + 1, lag)[0] - self._lost(applied, longest))

    def expected_steps(self) -> np.ndarray:
        """The same for the residuals' sum of squared steps, over all runs."""
        steps = len(self.basis) - len(self.runs)
        return np.asarray(
            np.pad([2 * steps, -2 * steps], (0, LONGEST_LAG - 1)) - self._lost(self.second_differences, LONGEST_LAG)
        )

    def _lost(self, applied: np.ndarray, longest: int) -> np.ndarray:
        """For a symmetric A with `applied` = A Q, the sums of the diagonals of A - R A R, where R = I - Q Q'."""
        other = applied - self.basis @ (self.basis.T @ applied) / 2
        sums = np.zeros(longest + 1)
        for run in self.runs:
            q = self.basis[run]
            u = other[run]
            for lag in range(min(longest + 1, len(q))):
                sums[lag] += (np.vdot(q[lag:], u[: len(q) - lag]) + np.vdot(u[lag:], q[: len(q) - lag])) * (
                    1 + (lag > 0)
                )
        return sums
