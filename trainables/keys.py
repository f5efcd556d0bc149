"""Counter-based random numbers: a draw is a hash of (seed, purpose, step, index).

There is no generator state, so a draw does not depend on the device, the pack or a resume.
"""

import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from trainables import ops
from trainables.ops.reference import GOLDEN_RATIO

__all__ = ["Keys"]


@functools.lru_cache(maxsize=4096)
def hash_purpose(purpose: str) -> int:
    """Return the salt that `Keys.fork` combines with a key."""
    return int.from_bytes(hashlib.sha256(purpose.encode()).digest()[:8], "little", signed=True)


@dataclass(frozen=True)
class Keys:
    """An array of keys, each of which identifies an independent random stream.

    Equal keys always produce equal draws, so call `fork` with a new purpose before each draw.
    """

    bits: Tensor
    """The int64 keys. Shapes below write `...` for `bits.shape`."""

    @classmethod
    def from_seeds(cls, seeds: int | Sequence[int], device: torch.device | str = "cpu") -> Self:
        """Create one key per seed.

        Args:
            seeds: One seed, or a sequence of seeds.
            device: The device of the keys and of their draws.

        Returns:
            Keys of shape () for one seed, or (len(seeds),).
        """
        return cls(torch.tensor(seeds, device="cpu").to(device, non_blocking=True)).fork("seed")

    def fork(self, purpose: str) -> Self:
        """Derive keys that are independent of these and of every other purpose.

        Args:
            purpose: A label that is hashed into the keys. Changing it changes the draws.

        Returns:
            Keys of the same shape.
        """
        return type(self)(ops.hash_splitmix64(self.bits ^ hash_purpose(purpose)))

    def at(self, index: Tensor) -> Self:
        """Derive child keys by index, on a new last axis.

        Args:
            index: int64 child indices, (count,) or (..., count).

        Returns:
            Keys of shape (..., count).
        """
        return type(self)(ops.hash_splitmix64(self.bits[..., None] + (index + 1) * GOLDEN_RATIO))

    def numbered(self, start: int, stop: int) -> Self:
        """Derive the child keys of a range of indices, on a new last axis.

        Args:
            start: The first index.
            stop: The exclusive last index.

        Returns:
            Keys of shape (..., stop - start).
        """
        return self.at(torch.arange(start, stop, device=self.bits.device))

    def _draw_signed_uniform(self, shape: tuple[int, ...]) -> Tensor:
        return ops.draw_signed_uniform(self.bits, math.prod(shape)).view((*self.bits.shape, *shape))

    def uniform(self, *shape: int) -> Tensor:
        """Draw from the uniform distribution on the open interval (0, 1).

        Args:
            *shape: The shape to draw per key.

        Returns:
            A float32 tensor, (..., *shape).
        """
        return self._draw_signed_uniform(shape).add_(1).mul_(0.5)

    def normal(self, *shape: int) -> Tensor:
        """Draw from the standard normal distribution.

        Args:
            *shape: The shape to draw per key.

        Returns:
            A float32 tensor, (..., *shape).
        """
        return self._draw_signed_uniform(shape).erfinv_().mul_(math.sqrt(2))

    def integers(self, below: int | Tensor, *shape: int) -> Tensor:
        """Draw integers uniformly from [0, `below`).

        Args:
            below: The exclusive upper bound. A tensor is broadcast against the result.
            *shape: The shape to draw per key.

        Returns:
            An int64 tensor, (..., *shape).
        """
        return self.numbered(0, math.prod(shape)).bits.view((*self.bits.shape, *shape)) % below
