"""The batch of step n, as a pure function of seed, data and n. The sampler has no other state."""

import hashlib
from dataclasses import dataclass

import numpy as np

from vktrain.data.shards import Shard

_FEISTEL_ROUNDS = 6


@dataclass(frozen=True)
class Batch:
    """All ranks' windows for one step. The loss is the weighted mean over the W - 1 targets of each."""

    windows_BW: np.ndarray
    weights_BT: np.ndarray

    @property
    def hash(self) -> str:
        content = self.windows_BW.astype("<u4").tobytes() + self.weights_BT.astype("<f4").tobytes()
        return hashlib.sha256(content).hexdigest()[:16]


@dataclass(frozen=True)
class Sampler:
    """Each epoch visits every window once, in an order of its own."""

    shard: Shard
    seed: int
    seq_len: int
    batch_size: int

    def batch(self, step: int) -> Batch:
        count, first = self.shard.window_count(self.seq_len), (step - 1) * self.batch_size
        places = (divmod(position, count) for position in range(first, first + self.batch_size))
        indices = [permute(index, count, f"{self.seed}/{epoch}") for epoch, index in places]
        weights_BT = np.ones((self.batch_size, self.seq_len), np.float32)
        return Batch(self.shard.windows(indices, self.seq_len), weights_BT)


def permute(index: int, count: int, key: str) -> int:
    """Where a keyed permutation of range(count) sends `index`, in constant memory.

    A Feistel network permutes the next power of four. Applying it until the result is in range again
    restricts it to a permutation of range(count).
    """
    half_bits = max(1, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for turn in range(_FEISTEL_ROUNDS):
            digest = hashlib.blake2b(f"{key}/{turn}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest, "little") & mask)
        index = left << half_bits | right
        if index < count:
            return index
