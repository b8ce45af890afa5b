"""Direct I/O: reads that bypass the page cache and land in a reused buffer. They must cover whole, aligned pages."""

import mmap
from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import Tensor
from trickletune.engine.hardware.disk import PAGE, open_uncached
from trickletune.engine.units import GIB
from trickletune.engine.weights.checkpoint import ITEM_BYTES, Span
from trickletune.engine.weights.mapping import DTYPES, cut_short, read_into

_LARGEST_READ_BYTES = GIB  # on Windows and macOS, Python would cut a larger one to 2 GiB less a byte: not whole pages


def direct_bytes(spans: Iterable[Span]) -> int:
    """Return the size of buffer that these spans need, with each widened to whole pages."""
    return sum(-(-(span.start % PAGE + span.nbytes) // PAGE) * PAGE for span in spans)


def page_buffer(size: int) -> Tensor:
    """Return bytes that start on a page boundary."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # private, since shared memory gets no huge pages
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def read_direct(span: Span, into: Tensor) -> Tensor:
    """Read the span into a buffer that starts on a page and has `direct_bytes` for it, and return a view of it."""
    lead = span.start % PAGE
    if lead % ITEM_BYTES[span.dtype]:  # it would lie unaligned in the buffer, which kernels do not allow
        lead = 0
        read_into(span, into[: span.nbytes])
    else:
        with open_uncached(span.path) as file:
            file.seek(span.start - lead)
            done, room = 0, into.numpy().data
            while done < lead + span.nbytes:
                piece = room[done : done + _LARGEST_READ_BYTES]
                count = 0 if done % PAGE else file.readinto(piece)  # only the file's end is not a whole page
                if not count:
                    raise cut_short(span)
                done += count
    return into[lead : lead + span.nbytes].view(DTYPES[span.dtype]).view(span.shape)
