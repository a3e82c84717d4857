"""The ranks of a launch, and how they talk on the host: over gloo, apart from any engine's collectives."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vktrain.errors import SharedError, describe

# Long enough for one rank to prepare a large corpus while the others wait.
_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    group: Any = None
    store: Any = None

    @staticmethod
    def join() -> "World":
        """The ranks that torchrun started, or this process alone."""
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return World()
        store, rank, size = next(dist.rendezvous("env://", timeout=_TIMEOUT))
        # A restarted rank would otherwise read the addresses of the ranks that died.
        store = dist.PrefixStore(f"vktrain/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
        group = dist.ProcessGroupGloo(dist.PrefixStore("host", store), rank, size, _TIMEOUT)
        return World(rank, size, int(os.environ.get("LOCAL_RANK", "0")), group, store)

    @property
    def leads(self) -> bool:
        """The leading rank prints, and writes the run directory."""
        return self.rank == 0

    def start_collectives(self, library: str) -> None:
        """Set up torch's default process group, which is the engine's."""
        if self.size > 1 and not dist.is_initialized():
            store = dist.PrefixStore("engine", self.store)
            dist.init_process_group(library, store=store, rank=self.rank, world_size=self.size)

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, on `tensor`'s device. It may reuse `tensor`'s memory."""
        if self.size == 1:
            return tensor
        host = tensor.cpu().contiguous()
        self.group.allreduce([host]).wait()
        return host.to(tensor.device)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order. Values travel as JSON, because torch's own way is a pickle."""
        text = json.dumps(value).encode()
        texts = [text]
        if self.size > 1:
            longest = max(int(length) for length in self._gather(torch.tensor([len(text)])))
            padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
            texts = [part.numpy().tobytes() for part in self._gather(padded)]
        return [json.loads(text) for text in texts]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the body fails on any rank, it fails on all with one message. It must run no collective."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        messages = self.gather(failure and describe(failure))
        failed = [rank for rank, message in enumerate(messages) if message]
        if failed:
            place = "" if len(failed) == self.size or failed == [0] else f"rank {failed[0]}: "
            raise SharedError(place + messages[failed[0]]) from failure

    def first_failure(self, message: str) -> str:
        """When one rank dies, the others fail on its silence. This gives every rank the first one's message."""
        if self.store is None:
            return message
        return self.store.compare_set("failure", "", f"rank {self.rank}: {message}").decode()

    def leave(self) -> None:
        """Wait for every rank, since torchrun kills the rest as soon as one exits with a failure."""
        self.gather(None)
        if dist.is_initialized():
            dist.destroy_process_group()

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        self.group.allgather([parts], [tensor]).wait()
        return parts
