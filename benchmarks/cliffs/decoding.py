"""A step of a language model's decoding: write one slot of the cached keys and values, then attend."""

from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.cliffs.rows import Row, check, measure

STEPS = 16


class Decoding(NamedTuple):
    """Caches of shape `(batch, heads, slots, features)`. A run writes the last `STEPS` of their `filled` slots."""

    batch: int
    heads: int
    slots: int
    features: int
    filled: int

    def caches(self):
        rng = np.random.default_rng(0)
        return [rng.standard_normal(self[:4], np.float32) for _ in range(2)]

    def tokens(self):
        """The position, query, key and value of each step."""
        rows = np.random.default_rng(1).standard_normal((STEPS, 3, self.batch, self.heads, self.features), np.float32)
        return [(position, *row) for position, row in enumerate(rows, self.filled - STEPS)]


def decode(*jobs):
    for job in jobs:
        check(ours := measure("ours:decode", job), theirs := measure("pytorch:decode", job))
        work = f"{' × '.join(map(str, job[:4]))}, {job.filled} slots filled"
        yield Row(work, ours.later / STEPS, "PyTorch", theirs.later / STEPS, "µs")


ROWS = {
    "decode-short": partial(decode, Decoding(1, 4, 128, 32, 128), Decoding(8, 8, 256, 64, 128)),
    "decode-long": partial(decode, Decoding(1, 12, 1024, 64, 64), Decoding(1, 12, 1024, 64, 1024)),
    "decode-batch": partial(decode, Decoding(16, 4, 4096, 32, 128), Decoding(16, 4, 4096, 32, 4096)),
}
