"""The ranks of a launch, and how they talk on the host: over gloo, apart from any engine's collectives."""

import hashlib
import json
import os
import sys
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vktrain.errors import SharedError, VktrainError, describe, listing
from vktrain.io.snapshots import share_requests

# Long enough for one rank to prepare a large corpus while the others wait. In training, `timeout` comes first.
_TIMEOUT = timedelta(hours=6)
_LONGEST_DOWNLOAD = timedelta(days=7)
_CLOSING_SECONDS = 0.2
# No rank receives under this tag. gloo needs the messages kept until the process ends.
_PROBE_TAG = 1
_UNANSWERED: list[Any] = []


class FirstFailureError(VktrainError):
    """An error whose message is already that of the rank which failed first."""


def _abort(message: str | None) -> None:
    if message:
        print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(2)


@dataclass(frozen=True)
class World:
    """This process's place among the ranks, and their collectives on the host."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    group: Any = None
    #: This launch's keys, and those that outlast a restart by torchrun.
    store: Any = None
    lasting_store: Any = None
    #: A name that these ranks share, and no others.
    launch: str = ""
    background_group: Any = None
    #: Ends the process from any thread, and says why if it is given a message.
    abort: Callable[[str | None], None] = _abort

    @staticmethod
    def join() -> "World":
        """The ranks that torchrun started, or this process alone."""
        is_alone = int(os.environ.get("WORLD_SIZE", "1")) == 1
        if is_alone and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return World()
        store, rank, size = next(dist.rendezvous("env://", timeout=_TIMEOUT))
        lasting = dist.PrefixStore("vktrain", store)
        if is_alone:
            return World(lasting_store=lasting)
        launch = _name_the_launch(lasting, rank, size)
        store = dist.PrefixStore(launch, lasting)
        host, background = (
            dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, size, _TIMEOUT)
            for name in ("host", "background")
        )
        world = World(rank, size, int(os.environ.get("LOCAL_RANK", "0")), host, store, lasting, launch, background)
        share_requests(world.once)
        return world

    def in_background(self) -> "World":
        """The same ranks for one other thread, whose collectives cannot get in the way of the main thread's."""
        return replace(self, group=self.background_group)

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, which prints and writes the run directory."""
        return self.rank == 0

    def start_collectives(self, library: str) -> None:
        """Set up torch's default process group, which is the engine's."""
        if self.size > 1 and not dist.is_initialized():
            store = dist.PrefixStore("engine", self.store)
            dist.init_process_group(library, store=store, rank=self.rank, world_size=self.size, timeout=_TIMEOUT)

    def subgroup(self, parts: Sequence[range]) -> dist.ProcessGroup:
        """The devices' process group for this rank's part of a partition of the ranks. A collective."""
        groups = [dist.new_group(list(part), _TIMEOUT) for part in parts]
        return next(group for group, part in zip(groups, parts, strict=True) if self.rank in part)

    def ranks_per_node(self) -> int:
        """How many ranks each node has, or all ranks if the nodes differ. A collective."""
        counts = set(self.gather(int(os.environ.get("LOCAL_WORLD_SIZE", self.size))))
        return min(*counts, self.size) if len(counts) == 1 else self.size

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, on `tensor`'s device. It may reuse `tensor`'s memory."""
        if self.size == 1:
            return tensor
        host = tensor.cpu().contiguous()
        self.group.allreduce([host]).wait()
        return host.to(tensor.device)

    def sum_on_device(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, in place, by the devices' own collectives. The host does not wait for it."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def start_max(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts to find a host tensor's maximum over ranks, in place. The function returned waits for it."""
        work = self.group.allreduce(tensor, dist.ReduceOp.MAX) if self.size > 1 else None

        def result() -> Tensor:
            if work:
                work.wait()
            return tensor

        return result

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order. Values travel as JSON, because torch's own way is a pickle."""
        text = json.dumps(value).encode()
        texts = [text]
        if self.size > 1:
            longest = max(int(length) for length in self._gather(torch.tensor([len(text)])))
            padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
            texts = [part.numpy().tobytes() for part in self._gather(padded)]
        return [json.loads(text) for text in texts]

    def once(self, key: str, compute: Callable[[], Any]) -> Any:
        """The result or the error of `compute`, which only the first rank to ask for `key` calls. No collective."""
        key = f"once/{hashlib.sha256(key.encode(errors='replace')).hexdigest()}"
        if self.store.add(f"{key}/asked", 1) == 1:
            try:
                outcome = [compute(), None]
            except Exception as failure:
                outcome = [None, describe(failure)]
            # The store takes 8 MiB in a value.
            self.store.set(key, zlib.compress(json.dumps(outcome).encode()))
        self.store.wait([key], _LONGEST_DOWNLOAD)
        value, error = json.loads(zlib.decompress(self.store.get(key)))
        if error:
            raise VktrainError(error)
        return value

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raises on all ranks, with one message, if the body fails on any. The body must run no collective."""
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

    def first_failure(self, error: Exception, when: str = "") -> str:
        """The message of the rank that failed first. When one dies, the others fail on its silence."""
        if self.store is None or isinstance(error, FirstFailureError):
            return when + describe(error)
        message = f"rank {self.rank}: {when}{describe(error)}"
        if not isinstance(error, VktrainError) and (dead := self._dead_ranks()):
            message = (
                f"{when}rank{'s' * (len(dead) > 1)} {listing([str(rank) for rank in dead])} died: "
                "killed, as for lack of memory, or crashed, or cut off from the network.\n"
                "torchrun's report on that node gives the signal. The same command resumes a run."
            )
        # The store may have died with the other rank.
        with suppress(RuntimeError):
            return self.store.compare_set("failure", "", message).decode()
        return message

    def collectives_begun(self) -> int:
        """The collectives begun on the host's group and the engine's, as far as they count. Any thread may ask."""
        count = 0
        for group in (self.group, dist.group.WORLD):
            with suppress(AttributeError, RuntimeError):
                count += group._get_sequence_number_for_group()  # type: ignore[union-attr]
        return count

    def store_set(self, key: str, value: str) -> None:
        """Stores a value that outlasts a restart by torchrun."""
        if self.lasting_store is not None:
            self.lasting_store.set(f"memory/{key}", value)

    def store_get(self, key: str) -> str | None:
        if self.lasting_store is None or not self.lasting_store.check([f"memory/{key}"]):
            return None
        return self.lasting_store.get(f"memory/{key}").decode()

    def leave(self) -> None:
        """Wait for every rank, since torchrun kills the rest as soon as one exits with a failure."""
        self.gather(None)
        if dist.is_initialized():
            dist.destroy_process_group()

    def _dead_ranks(self) -> list[int]:
        """The ranks whose connections have closed. gloo refuses at once to send to them."""
        # A process that ends closes its connections one after the other.
        time.sleep(_CLOSING_SECONDS)
        dead = []
        for rank in set(range(self.size)) - {self.rank}:
            try:
                _UNANSWERED.append(self.background_group.send([torch.zeros(1)], rank, _PROBE_TAG))
            except RuntimeError:
                dead.append(rank)
        return sorted(dead)

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        self.group.allgather([parts], [tensor]).wait()
        return parts


def _name_the_launch(store: Any, rank: int, size: int) -> str:
    """A fresh name from rank 0, under which no rank finds the addresses of those that died before a restart.

    torchrun's count of restarts will not do: a node that restarts only because another did leaves its own as it was.
    """
    own = uuid.uuid4().hex
    if rank:
        store.set(f"hello/{rank}", own)
        launch = store.get(f"welcome/{own}").decode()
        store.add(f"{launch}/joined", 1)
        return launch
    deadline = time.monotonic() + _TIMEOUT.total_seconds()
    while time.monotonic() < deadline:
        # A greeting may still be a dead rank's, so all are answered until the living have joined.
        for other in range(1, size):
            store.set(f"welcome/{store.get(f'hello/{other}').decode()}", own)
        time.sleep(0.05)
        if store.add(f"{own}/joined", 0) >= size - 1:
            return own
    raise VktrainError("not all ranks joined the launch.")
