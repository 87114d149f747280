"""The methods that `torch.distributed` calls on a process group."""

from __future__ import annotations

import math
import weakref
from typing import Any, Callable, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..._comm.handles import conclude
from ..._comm.process_sets import PrivateSet
from ..._comm.refusals import Arguments, Place, keeps_place
from ..._core import Communicator
from . import steps
from .steps import Step, flatten
from .work import Tracker, Work

NAME = "ringfuse"
_SUM = dist.ReduceOp(dist.ReduceOp.SUM)
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _op_in(opts: Any) -> Any:
    return _SUM if opts is None else opts.reduceOp


def _counts(tensors: list[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _keeps_place(title: str) -> Callable[[_Method], _Method]:
    def locate(given: Arguments) -> Place:
        op = getattr(given.get("opts"), "reduceOp", None)
        return Place(steps.title_of(title, op), None, given["self"]._ranks)

    return keeps_place(locate)


def _end(communicator: Communicator, tracker: Tracker) -> None:
    communicator.shutdown()
    tracker.close()


class Group(dist.ProcessGroup):
    """A `ProcessGroup`, since only recent releases of torch take a `Backend` written in Python.

    Most arguments are lists of one item, from when a process could bring several GPUs.
    """

    supports_splitting = supports_coalescing = False

    def __init__(self, communicator: Communicator, job_ranks: list[int], name: str) -> None:
        super().__init__(communicator.rank(), communicator.size())
        self.communicator, self._job_ranks, self._name = communicator, job_ranks, name
        self._ranks = PrivateSet(communicator)
        self._tracker = Tracker()
        self._coalesced: tuple[list[Step], list[Tensor]] | None = None
        # Older releases only drop a group that is destroyed. This also runs when Python exits.
        self._finalizer = weakref.finalize(self, _end, communicator, self._tracker)

    def shutdown(self) -> None:
        self._finalizer()

    abort = shutdown

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    group_name = property(getGroupName)

    def _get_backend(self, device: torch.device) -> Group:
        return self

    def _track(self, submitted: list[Step], outputs: list[Tensor]) -> Work:
        if self._coalesced is None:
            return self._tracker.track(submitted, outputs)
        # As with NCCL, only the work that ends the block stands for them.
        self._coalesced[0].extend(submitted)
        self._coalesced[1].extend(outputs)
        return Work(self._tracker, [], outputs)

    def _one_a_rank(self, tensors: list[Tensor]) -> list[Tensor]:
        if len(tensors) != self.size():
            raise ValueError(f"the list has {len(tensors)} tensors for {self.size()} ranks")
        return tensors

    def _root_in(self, opts: Any) -> int:
        root: int = 0 if opts is None else opts.rootRank
        if not 0 <= root < self.size():
            raise ValueError(f"invalid root rank {root} in a group of {self.size()}")
        return root

    def _only(self, rank: int, count: int) -> list[int]:
        return [count if peer == rank else 0 for peer in range(self.size())]

    @_keeps_place("allreduce")
    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        [tensor] = tensors
        return self._track([steps.allreduce(self._ranks, tensor, _op_in(opts))], tensors)

    @_keeps_place("allreduce")
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        op = _op_in(opts)
        submitted = [steps.allreduce(self._ranks, tensor, op, alone=False) for tensor in tensors]
        return self._track(submitted, tensors)

    @_keeps_place("allreduce")
    def reduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        [tensor] = tensors
        operand = tensor if self.rank() == self._root_in(opts) else tensor.detach().clone()
        return self._track([steps.allreduce(self._ranks, operand, _op_in(opts))], tensors)

    @_keeps_place("broadcast")
    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Work:
        [tensor] = tensors
        root = self._job_ranks[self._root_in(opts)]
        return self._track([steps.broadcast(self._ranks, tensor, root)], tensors)

    @_keeps_place("allgather")
    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        [parts], [tensor] = outputs, inputs
        expected = _counts(self._one_a_rank(parts))
        return self._track([steps.allgather(self._ranks, parts, expected, tensor)], parts)

    @_keeps_place("allgather")
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        """`outputs` has a list for each rank."""
        parts = [part for of_rank in outputs for part in of_rank]
        expected = [sum(_counts(of_rank)) for of_rank in outputs]
        return self._track([steps.allgather(self._ranks, parts, expected, flatten(inputs))], parts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    @_keeps_place("allgather")
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        submitted = [
            steps.allgather_into(self._ranks, output, tensor)
            for output, tensor in zip(outputs, inputs)
        ]
        return self._track(submitted, outputs)

    @_keeps_place("reducescatter")
    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Work:
        [output], [parts] = outputs, inputs
        if _counts(self._one_a_rank(parts)) != [output.numel()] * self.size():
            raise ValueError(
                f"each input must have the output's {output.numel()} elements: {_counts(parts)}"
            )
        return self.reduce_scatter_single(output, flatten(parts), opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    @_keeps_place("reducescatter")
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        submitted = [
            steps.reducescatter(
                self._ranks, output, flatten([tensor]), _op_in(opts), len(inputs) == 1
            )
            for output, tensor in zip(outputs, inputs)
        ]
        return self._track(submitted, outputs)

    @_keeps_place("alltoall")
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        expected, sent = _counts(self._one_a_rank(outputs)), _counts(self._one_a_rank(inputs))
        step = steps.alltoall(self._ranks, outputs, expected, flatten(inputs), sent)
        return self._track([step], outputs)

    @_keeps_place("alltoall")
    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Work:
        expected, sent = self._shares(output, output_rows), self._shares(tensor, input_rows)
        step = steps.alltoall(self._ranks, [output], expected, flatten([tensor]), sent)
        return self._track([step], [output])

    def _shares(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """Each rank's number of elements, given its rows. No rows mean equal shares."""
        rows = list(rows) or [len(tensor) // self.size()] * self.size()
        if len(rows) != self.size() or sum(rows) != len(tensor):
            raise ValueError(f"{len(tensor)} rows do not split as {rows} among {self.size()} ranks")
        return [int(count) * math.prod(tensor.shape[1:]) for count in rows]

    @_keeps_place("alltoall")
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        [tensor], root = inputs, self._root_in(opts)
        parts = self._one_a_rank(outputs[0]) if self.rank() == root else []
        expected, sent = _counts(parts) or [0] * self.size(), self._only(root, tensor.numel())
        step = steps.alltoall(self._ranks, parts, expected, flatten(inputs), sent)
        return self._track([step], parts or inputs)

    @_keeps_place("alltoall")
    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        root = self._root_in(opts)
        outputs = [output] if self.rank() == root else []
        expected = [tensor.numel() * len(outputs)] * self.size()
        sent = self._only(root, tensor.numel())
        step = steps.alltoall(self._ranks, outputs, expected, flatten([tensor]), sent)
        return self._track([step], outputs or [tensor])

    @_keeps_place("alltoall")
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Work:
        [output], root = outputs, self._root_in(opts)
        parts = self._one_a_rank(inputs[0]) if self.rank() == root else []
        expected, sent = self._only(root, output.numel()), _counts(parts) or [0] * self.size()
        flat = flatten(parts or [output.new_empty(0)])
        return self._track([steps.alltoall(self._ranks, outputs, expected, flat, sent)], outputs)

    def barrier(self, opts: Any = None) -> Work:
        handle = conclude(self.communicator.barrier_async(), False, lambda: None)
        return self._track([Step(handle)], [])

    def start_coalescing(self, device: torch.device) -> None:
        self._coalesced = [], []

    def end_coalescing(self, device: torch.device) -> Work:
        (submitted, outputs), self._coalesced = self._coalesced or ([], []), None
        return self._track(submitted, outputs)

    def send(self, *arguments: object) -> NoReturn:
        raise NotImplementedError(
            "the ringfuse back end has no send or recv; use all_to_all_single, a broadcast in a "
            'group of the two ranks, or new_group(backend="gloo")'
        )

    recv = recv_anysource = send

    # The names in older releases.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing
