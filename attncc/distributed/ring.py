"""A process group as a ring: point-to-point transfers, and errors that are raised on every rank.

A rank that raised on its own would leave the others waiting for it. So a rank defers its error, completes its
transfers, and raises at the next `synchronise`.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from attncc.core.errors import ArgumentError, ArgumentTypeError, DeviceError


class RankRing:
    def __init__(self, group: Any, like: Any) -> None:
        """`like` is a tensor on the device that this rank works on. The caller checks that it is a tensor."""
        if not dist.is_available() or not dist.is_initialized():
            raise ArgumentError("there is no process group; call torch.distributed.init_process_group first")
        self.group = dist.group.WORLD if group is None else group
        if not isinstance(self.group, dist.ProcessGroup):
            raise ArgumentTypeError(f"group was {group!r:.60}; it must be a process group that this process is in")
        self.rank, self.size = self.group.rank(), self.group.size()
        self.backends = dict(pair.split(":") for pair in dist.get_backend_config(self.group).split(","))
        on_gpu = isinstance(like, torch.Tensor) and like.is_cuda
        # Synchronise on the host if possible, since reading a device's tensor waits for all its queued work.
        self.sync_device = torch.device("cpu" if "cpu" in self.backends else like.device if on_gpu else "cuda")
        self.error: Exception | None = None

    @contextmanager
    def deferring_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error

    def synchronise(
        self, call: str, invariants: dict[str, Any], lengths: Sequence[int] = (0, 0)
    ) -> list[tuple[int, ...]]:
        """Raises on every rank if any has failed, or if their invariants differ. Returns all ranks' `lengths`."""
        shown = {"the call": call} | {name: repr(x) for name, x in invariants.items()}
        mine = [self.error is not None, zlib.crc32(repr(shown).encode()), *lengths]
        rows = torch.stack(self.gather(torch.tensor(mine, device=self.sync_device))).tolist()
        failed, digests, *all_lengths = zip(*rows, strict=True)
        if any(failed) or len(set(digests)) > 1:
            raise self._error_for_all(shown)
        return all_lengths

    def _error_for_all(self, shown: dict[str, str]) -> Exception:
        error, self.error = self.error, None
        reports: list[Any] = [None] * self.size
        with torch.cuda.device(self.sync_device if self.sync_device.type == "cuda" else -1):
            dist.all_gather_object(reports, (shown, error and f"{type(error).__name__}: {error}"), self.group)
        if error:
            return error
        for rank, (theirs, failure) in enumerate(reports):
            if failure:
                return DeviceError(f"rank {rank} failed in {theirs['the call']}, with {failure}")
        first = reports[0][0]
        rank, other = next((rank, theirs) for rank, (theirs, _) in enumerate(reports) if theirs != first)
        name = next(name for name in first | other if first.get(name) != other.get(name))
        return ArgumentError(
            f"{name} is {first.get(name)} on rank 0 and {other.get(name)} on rank {rank}; it must be the same on all"
        )

    def check_device(self, name: str, x: torch.Tensor) -> None:
        if x.device.type not in self.backends:
            raise ArgumentError(f"{name} is on {x.device}; the group takes tensors on {' or '.join(self.backends)}")

    def gather(self, x: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        dist.all_gather([_bytes(part) for part in parts], _bytes(x), self.group)
        return parts

    def send_recv(self, tensors: Sequence[torch.Tensor], hops: int, length: int) -> Callable[[], list[torch.Tensor]]:
        """Starts sending [B, H, S, D] tensors `hops` ranks on. The result waits for the incoming ones, S=`length`."""
        device = tensors[0].device
        transfer_device = "cpu" if self.backends[device.type] == "gloo" else device  # gloo sends from host memory only
        sent = [x.to(transfer_device).contiguous() for x in tensors]
        received = [x.new_empty(*x.shape[:2], length, x.shape[3]) for x in sent]
        operations = [
            dist.P2POp(function, _bytes(x), dist.get_global_rank(self.group, peer % self.size), self.group)
            for function, side, peer in ((dist.isend, sent, self.rank + hops), (dist.irecv, received, self.rank - hops))
            for x in side
            if x.numel()
        ]
        requests = dist.batch_isend_irecv(operations) if operations else []

        def wait() -> list[torch.Tensor]:
            for request in requests:
                request.wait()
            sent.clear()  # only now may their memory be used again
            return [x.to(device) for x in received]

        return wait


def _bytes(x: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor viewed as bytes, since no back end takes every element type."""
    return x.detach().as_strided((x.numel(),), (1,)).view(torch.uint8)
