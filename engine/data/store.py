"""Tokenised examples on disk. A sample is read when it is needed, so memory does not grow with the data.

`tokens.bin` holds each token as a little-endian uint32 whose top bit says whether the loss covers it. `samples.bin`
holds a length and a group for each sample; samples of one group are never split between training and held-out.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from engine.data.packing import Sample

_TOKEN = np.dtype("<u4")
_ENTRY = np.dtype([("length", "<u4"), ("group", "<u8")])
_LEARNED = np.uint32(1 << 31)


def write_store(folder: Path, samples: Iterable[tuple[Sample, int]]) -> None:
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "samples.bin").open("wb") as entries:
        for sample, group in samples:
            tokens.write((sample.ids.astype(_TOKEN) | sample.learned * _LEARNED).astype(_TOKEN).tobytes())
            entries.write(np.array((len(sample), group), _ENTRY).tobytes())


class TokenStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        entries = np.fromfile(folder / "samples.bin", _ENTRY)
        self.lengths: NDArray[np.int64] = entries["length"].astype(np.int64)
        self.groups: NDArray[np.uint64] = entries["group"].copy()
        self._ends = np.cumsum(self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def read(self, indices: Iterable[int]) -> list[Sample]:
        samples = []
        with (self.folder / "tokens.bin").open("rb") as file:
            for index in map(int, indices):
                length = int(self.lengths[index])
                file.seek((int(self._ends[index]) - length) * _TOKEN.itemsize)
                tokens = np.frombuffer(file.read(length * _TOKEN.itemsize), _TOKEN)
                samples.append(Sample((tokens & ~_LEARNED).astype(np.int64), tokens >= _LEARNED, index))
        return samples
