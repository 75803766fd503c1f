"""The shuffles of a permutation test."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import spans

_BLOCK = 2048
"""Shuffles drawn from one random stream. Changing it would change every seeded result."""


@dataclass(frozen=True)
class SignFlips:
    """Flips of each subject's sign: all there are if that is at most `wanted`. The first flips nothing."""

    subjects: int
    wanted: int
    seed: int

    @property
    def exhaustive(self) -> bool:
        return bool(2**self.subjects <= self.wanted)

    def __len__(self) -> int:
        return 2**self.subjects if self.exhaustive else self.wanted

    def __iter__(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Blocks of shuffles, each as its place among all and a (shuffles, subjects) matrix of 1 and -1."""
        for number, part in enumerate(spans(len(self), _BLOCK)):
            if self.exhaustive:
                flipped = np.arange(part.start, part.stop)[:, None] >> np.arange(self.subjects) & 1 == 1
            else:
                flipped = (
                    np.random.default_rng([self.seed, number]).random((part.stop - part.start, self.subjects)) < 0.5
                )
                flipped[0] &= number > 0
            yield part, 1 - 2 * flipped.astype(np.float32)
