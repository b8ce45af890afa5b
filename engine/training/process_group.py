"""The collective operations between the ranks of a run, over torch.distributed.

Python objects always travel by gloo, which notices at once that a process has gone. Tensors travel by NCCL between GPUs
that have it.
"""

import datetime
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from trickletune.engine.errors import UserError, is_out_of_memory
from trickletune.engine.hardware.ranks import Rank
from trickletune.engine.planning.layout import BUCKET_BYTES

Message = TypeVar("Message")

_TIMEOUT = datetime.timedelta(days=2)  # the other ranks wait while rank 0 downloads or saves


class LostContact(UserError):
    """Another rank has gone."""

    def __init__(self) -> None:
        super().__init__(
            "One of the run's processes ended unexpectedly, perhaps for lack of memory. Its last checkpoint is "
            "safe. Resume the run, with fewer processes if it happens again."
        )


def rendezvous_store(path: str) -> Any:
    """Return the store through which ranks on one computer find each other. It is a file, so it opens no port."""
    return dist.FileStore(path, -1)  # type: ignore[attr-defined]


class ProcessGroup:
    """All the ranks of a run. Each of them must make the same collective calls in the same order."""

    def __init__(self, rank: Rank, store: Any) -> None:
        """Wait for the other ranks. Without a store, they meet as torchrun has arranged."""
        self.rank, self._tensor_group = rank, None
        self.is_intact = True
        """False once a rank has gone or a collective was left halfway, after which no other can be made."""
        with self._in_contact():
            dist.init_process_group("gloo", store=store, rank=rank.number, world_size=rank.size, timeout=_TIMEOUT)

    def use_nccl(self) -> None:
        """Send tensors by NCCL from now on."""
        with self._in_contact():
            self._tensor_group = dist.new_group(backend="nccl")

    def broadcast_object(self, message: object = None) -> object:
        """Return rank 0's message on every rank."""
        box = [message]
        with self._in_contact():
            dist.broadcast_object_list(box, 0)
        return box[0]

    def all_gather_object(self, message: Message) -> list[Message]:
        """Return every rank's message on every rank."""
        messages = [message] * self.rank.size
        with self._in_contact():
            dist.all_gather_object(messages, message)
        return messages

    def broadcast(self, tensors: Iterable[Tensor], root: int = 0) -> None:
        """Replace every rank's values with the root's."""
        self._in_buckets(tensors, lambda bucket: dist.broadcast(bucket, root, self._tensor_group))

    def reduce(self, tensors: Iterable[Tensor], root: int = 0) -> None:
        """Replace the root's values with the sum of every rank's. The other ranks' values are left undefined."""
        self._in_buckets(tensors, lambda bucket: dist.reduce(bucket, root, group=self._tensor_group))

    @torch.no_grad()
    def _in_buckets(self, tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
        """Apply a collective to flat buckets of bounded size, so that it needs few calls and little memory."""
        capacity = BUCKET_BYTES // torch.float32.itemsize
        buckets: list[list[Tensor]] = []
        room = 0
        try:
            for piece in (piece for tensor in tensors for piece in tensor.view(-1).split(capacity)):
                if len(piece) > room:
                    buckets.append([])
                    room = capacity
                buckets[-1].append(piece)
                room -= len(piece)
            for pieces in buckets:
                bucket = torch.cat(pieces)
                with self._in_contact():
                    collective(bucket)
                for piece, values in zip(pieces, bucket.split(list(map(len, pieces))), strict=True):
                    piece.copy_(values)
        except Exception as error:
            self.is_intact = False
            if self.rank.number == 0:
                raise
            # Rank 0 is inside this collective and could not hear a report. It does notice when this process ends.
            raise LostContact from error

    @contextmanager
    def _in_contact(self) -> Iterator[None]:
        if not self.is_intact:
            raise LostContact
        try:
            yield
        except RuntimeError as error:
            self.is_intact = False
            if is_out_of_memory(error):
                raise
            raise LostContact from error

    def close(self) -> None:
        dist.destroy_process_group()
