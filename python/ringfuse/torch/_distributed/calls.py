"""The methods that `torch.distributed` calls on a back end."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from datetime import timedelta
from typing import Any, Callable, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler

from ... import _core
from ..._base.exiting import at_exit
from ..._comm.handles import conclude
from ..._comm.messages import ANY_SOURCE, as_natural
from ..._comm.operations import ASYNC, IN_PLACE, grouped_allreduce, watchers
from ..._comm.process_sets import PrivateSet
from ..._comm.reduce_ops import Average
from ..._comm.refusals import Arguments, Place, keeps_place
from ..._core import Communicator
from .aliasing import extent_of
from .events import begin_event
from .monitored_barrier import monitored_barrier
from .steps import OPTIONS, Function, Submitter, counts_of, title_of
from .work import Finished, Step, Tracker, Work

_SUM = dist.ReduceOp(dist.ReduceOp.SUM)
_UNSET = timedelta(0)  # torch gives a call with no timeout of its own a negative one.
_Method = TypeVar("_Method", bound=Callable[..., Any])
_Item = TypeVar("_Item")
Tensors = list[Tensor]


class Members(NamedTuple):
    communicator: Communicator
    job: Communicator  # The one that it is a subset of, or else itself.
    job_ranks: list[int]


def _op_in(opts: Any) -> Any:
    return _SUM if opts is None else opts.reduceOp


def _only(tensors: list[_Item]) -> _Item:
    if len(tensors) != 1:
        raise ValueError(f"a call takes one tensor from each rank, not a list of {len(tensors)}")
    return tensors[0]


def _checked(tag: int) -> int:
    return tag if 0 <= tag < 1 << 31 else as_natural(tag, "tag")


def _keeps_place(title: str) -> Callable[[_Method], _Method]:
    def locate(given: Arguments) -> Place:
        op = getattr(given.get("opts"), "reduceOp", None)
        return Place(title_of(title, op), None, given["self"]._ranks)

    return keeps_place(locate)


def _end(communicator: Communicator, tracker: Tracker) -> None:
    communicator.shutdown()
    tracker.close()


class Calls:
    """Most arguments are lists of one item, from when a process could bring several GPUs."""

    _needs_work = True  # Whether torch waits for one even after a call that is not asynchronous.

    def __init__(self, members: Members, backend_name: str, timeout: timedelta) -> None:
        self.members, self._backend_name = members, backend_name
        self.communicator = communicator = members.communicator
        self._rank, self._size = communicator.rank(), communicator.size()
        self._ranks = PrivateSet(communicator)
        self._tracker = Tracker()
        self._submitter = Submitter(self._ranks, self._tracker)
        self._coalesced: tuple[list[Step], Tensors, Tensors] | None = None
        self._sent = Finished(self._tracker, [], [])
        self._collectives = 0
        self._barrier_tags = itertools.count(-1, -1)
        # Older releases only drop a group that is destroyed. The later finalizer then runs first.
        self._finalizer = weakref.finalize(self, _end, communicator, self._tracker)
        weakref.finalize(self, self._tracker.finish_collectives).atexit = False
        weakref.finalize(self, at_exit(self._finalizer)).atexit = False
        self.set_timeout(timeout)

    def shutdown(self) -> None:
        self._tracker.finish_collectives()
        self.abort()

    def abort(self) -> None:
        self._finalizer()

    @property
    def is_running(self) -> bool:
        return self._finalizer.alive

    def getBackendName(self) -> str:
        return self._backend_name

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._milliseconds = timeout // timedelta(milliseconds=1)
        self.communicator.set_timeout(self._milliseconds)

    def _synchronize_within(self, timeout: timedelta, handle: int) -> Any:
        self.communicator.set_timeout(timeout // timedelta(milliseconds=1))
        try:
            return _core.synchronize(handle)
        finally:
            self.communicator.set_timeout(self._milliseconds)

    def _ran(
        self, opts: Any, function: Function, source: Tensor, target: Any, peer: int, detail: Any
    ) -> bool:
        """Runs a blocking call to its end if nothing is in its way. A `Work` would cost as much."""
        # Before torch 2.8 most options do not say whether the call is asynchronous.
        if getattr(opts, "asyncOp", True) or profiler._is_profiler_enabled:
            return False
        if self._tracker.pending or self._coalesced or watchers or opts.timeout > _UNSET:
            return False
        ran = function(self.communicator, source, target, peer, detail, True) is not NotImplemented
        if not (ran or self._submitter.run_exported(function, source, target, peer, detail)):
            return False
        self._collectives += 1
        return True

    def _finished(self, outputs: Tensors) -> Work | None:
        return Finished(self._tracker, [], outputs) if self._needs_work else None

    def _start(
        self,
        event: str,
        opts: Any,
        inputs: Tensors,
        outputs: Tensors,
        submit: Callable[[], list[Step]],
        is_collective: bool = True,
    ) -> Work:
        tracker = self._tracker
        if tracker.staged:
            tracker.finish_users_of([*inputs, *outputs], staged_only=True)
        if tracker.pending and (is_collective or not outputs):
            tracker.finish_receives_on([*inputs, *outputs])
        steps = submit()
        self._collectives += is_collective
        if self._coalesced is not None and is_collective:
            # As with NCCL, only the work that ends the block stands for them.
            self._coalesced[0].extend(steps)
            self._coalesced[1].extend(inputs)
            self._coalesced[2].extend(outputs)
            return Work(tracker, [], outputs)
        work = tracker.track(steps, inputs, outputs, is_collective)
        if opts is not None and opts.timeout > _UNSET:
            work.synchronize_step = functools.partial(self._synchronize_within, opts.timeout)
        if profiler._is_profiler_enabled:
            work.on_end = begin_event(f"{self._backend_name}:{event}", inputs)
        return work

    def _one_a_rank(self, tensors: Tensors) -> Tensors:
        if len(tensors) != self._size:
            raise ValueError(f"the list has {len(tensors)} tensors for {self._size} ranks")
        return tensors

    def _job_rank_of(self, rank: int, what: str = "root rank") -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"invalid {what} {rank} in a group of {self._size}")
        return self.members.job_ranks[rank]

    def _root_in(self, opts: Any) -> tuple[int, bool]:
        """As a rank of the job, and whether it is this one."""
        root = 0 if opts is None else opts.rootRank
        return self._job_rank_of(root), root == self._rank

    @_keeps_place("allreduce")
    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work | None:
        tensor, op = _only(tensors), _op_in(opts)
        options = OPTIONS.get(op.op)
        if options and self._ran(opts, _core.flat_allreduce, tensor, None, 0, options):
            return self._finished(tensors)
        reduce = self._submitter.reduce
        return self._start("all_reduce", opts, tensors, tensors, lambda: [reduce(tensor, op, None)])

    @_keeps_place("allreduce")
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        def submit() -> list[Step]:
            return [self._submitter.reduce(t, _op_in(opts), None, alone=False) for t in tensors]

        return self._start("all_reduce", opts, tensors, tensors, submit)

    def average(self, whole: Tensor, parts: Tensors, wire: int) -> Work:
        """Compresses `parts`, the views that make up `whole`. With none it is not compressed."""

        def submit() -> list[Step]:
            if not parts:
                return [self._submitter.reduce(whole.div_(self._size), _SUM, None)]
            options = None, Average, 1.0, 1.0, self._ranks, wire, True
            handle = grouped_allreduce(parts, IN_PLACE, ASYNC, *options)
            _core.poll(handle)  # That starts it.
            return [Step(handle)]

        return self._start("all_reduce", None, [whole], [whole], submit)

    @_keeps_place("reduce")
    def reduce(self, tensors: Tensors, opts: Any = None) -> Work | None:
        tensor, op, (root, is_root) = _only(tensors), _op_in(opts), self._root_in(opts)
        options = OPTIONS.get(op.op)
        if options and self._ran(opts, _core.flat_reduce, tensor, None, root, options):
            return self._finished(tensors)
        reduce = self._submitter.reduce
        return self._start(
            "reduce", opts, tensors, tensors, lambda: [reduce(tensor, op, root, is_root)]
        )

    @_keeps_place("broadcast")
    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work | None:
        tensor, (root, is_root) = _only(tensors), self._root_in(opts)
        if self._ran(opts, _core.flat_broadcast, tensor, None, root, None):
            return self._finished(tensors)
        broadcast = self._submitter.broadcast
        return self._start(
            "broadcast", opts, tensors, tensors, lambda: [broadcast(tensor, root, is_root)]
        )

    @_keeps_place("allgather")
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        parts = _only(outputs)
        return self._gather_all([[part] for part in self._one_a_rank(parts)], inputs, opts)

    @_keeps_place("allgather")
    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._gather_all(outputs, inputs, opts)

    def _gather_all(self, by_rank: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        parts, submitter = [part for of_rank in by_rank for part in of_rank], self._submitter
        expected = [sum(counts_of(of_rank)) for of_rank in by_rank]

        def submit() -> list[Step]:
            return [submitter.allgather(parts, expected, submitter.flatten(inputs))]

        return self._start("all_gather", opts, inputs, parts, submit)

    @_keeps_place("allgather")
    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work | None:
        if self._ran(opts, _core.flat_allgather, tensor, output, 0, None):
            return self._finished([output])
        return self.all_gather_single_coalesced([output], [tensor], opts)

    @_keeps_place("allgather")
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        def submit() -> list[Step]:
            return [self._submitter.start(_core.flat_allgather, *p) for p in zip(inputs, outputs)]

        return self._start("all_gather", opts, inputs, outputs, submit)

    @_keeps_place("reducescatter")
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        output, parts, submitter = _only(outputs), _only(inputs), self._submitter
        counts = counts_of(self._one_a_rank(parts))
        if counts[self._rank] != output.numel():
            raise ValueError(
                f"input {self._rank} must have the output's {output.numel()} elements: {counts}"
            )

        def submit() -> list[Step]:
            if len(set(counts)) > 1:
                return submitter.reduce_each(output, parts, _op_in(opts), self.members.job_ranks)
            return [submitter.reducescatter(output, submitter.flatten(parts), _op_in(opts))]

        return self._start("reduce_scatter", opts, parts, outputs, submit)

    @_keeps_place("reducescatter")
    def reduce_scatter_single(
        self, output: Tensor, tensor: Tensor, opts: Any = None
    ) -> Work | None:
        options = OPTIONS.get(_op_in(opts).op)
        fits = options and tensor.numel() == self._size * output.numel()
        if fits and self._ran(opts, _core.flat_reducescatter, tensor, output, 0, options):
            return self._finished([output])
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    @_keeps_place("reducescatter")
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        def submit() -> list[Step]:
            terms = _op_in(opts), len(inputs) == 1
            return [self._submitter.reducescatter(*pair, *terms) for pair in zip(outputs, inputs)]

        return self._start("reduce_scatter", opts, inputs, outputs, submit)

    def _exchange(
        self,
        event: str,
        opts: Any,
        function: Function,
        inputs: Tensors,
        outputs: Tensors,
        *terms: Any,
    ) -> Work:
        submitter = self._submitter

        def submit() -> list[Step]:
            source = submitter.flatten(inputs) if inputs else outputs[0].new_empty(0)
            return [submitter.start_for_many(function, source, outputs, *terms)]

        return self._start(event, opts, inputs, outputs, submit)

    @_keeps_place("alltoall")
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        counts = counts_of(self._one_a_rank(inputs)), counts_of(self._one_a_rank(outputs))
        return self._exchange("all_to_all", opts, _core.flat_alltoall, inputs, outputs, 0, counts)

    @_keeps_place("alltoall")
    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Work | None:
        counts = None
        if (
            input_rows
            or output_rows
            or tensor.shape[0] % self._size
            or output.shape[0] % self._size
        ):
            counts = self._shares(tensor, input_rows), self._shares(output, output_rows)
        if self._ran(opts, _core.flat_alltoall, tensor, output, 0, counts):
            return self._finished([output])
        return self._exchange(
            "all_to_all", opts, _core.flat_alltoall, [tensor], [output], 0, counts
        )

    def _shares(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """Each rank's number of elements, given its rows. No rows mean equal shares."""
        rows = list(rows) or [len(tensor) // self._size] * self._size
        if len(rows) != self._size or sum(rows) != len(tensor):
            raise ValueError(f"{len(tensor)} rows do not split as {rows} among {self._size} ranks")
        return [int(count) * math.prod(tensor.shape[1:]) for count in rows]

    @_keeps_place("gather")
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        root, is_root = self._root_in(opts)
        parts = self._one_a_rank(outputs[0]) if is_root else []
        counts: Any = [], counts_of(parts)
        return self._exchange("gather", opts, _core.flat_gather, inputs, parts, root, counts)

    @_keeps_place("gather")
    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        root, is_root = self._root_in(opts)
        outputs = [output] if is_root else []
        counts: Any = [], [tensor.numel()] * self._size
        return self._exchange("gather", opts, _core.flat_gather, [tensor], outputs, root, counts)

    @_keeps_place("scatter")
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        root, is_root = self._root_in(opts)
        parts = self._one_a_rank(inputs[0]) if is_root else []
        counts: Any = counts_of(parts), []
        return self._exchange("scatter", opts, _core.flat_scatter, parts, outputs, root, counts)

    def barrier(self, opts: Any = None) -> Work:
        def submit() -> list[Step]:
            handle = conclude(self.communicator.barrier_async(), False, lambda: None)
            if opts is None or getattr(opts, "asyncOp", True):
                _core.poll(handle)  # That starts it.
            return [Step(handle)]

        return self._start("barrier", opts, [], [], submit)

    def start_coalescing(self, *device: torch.device) -> None:
        self._coalesced = [], [], []

    def end_coalescing(self, *device: torch.device) -> Work:
        (steps, inputs, outputs), self._coalesced = self._coalesced or ([], [], []), None
        return self._tracker.track(steps, inputs, outputs, is_collective=True)

    def _message(self, function: Function, tensors: Tensors, peer: int | None, tag: int) -> Work:
        tensor, tracker, sends = _only(tensors), self._tracker, function is _core.flat_send
        rank = ANY_SOURCE if peer is None else self._job_rank_of(peer, "rank")
        outputs, handle = [] if sends else tensors, NotImplemented
        # The usual case, in fewer calls.
        if not (
            (tracker.pending and (tracker.staged or tracker.messages_on(tensor)))
            or profiler._is_profiler_enabled
        ):
            handle = function(self.communicator, tensor, None, rank, tag, False)
        if handle is None:
            return self._sent
        if handle is NotImplemented:
            event = "send" if sends else "recvAnySource" if peer is None else "recv"
            call, start = (function, tensor, rank, tag), self._submitter.message
            work = self._start(event, None, tensors, outputs, lambda: [start(*call)], False)
        else:
            work = tracker.track([Step(handle)], tensors, outputs, False)
        work.sender, work.extent = peer, extent_of(tensor)
        return work

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._message(_core.flat_send, tensors, peer, _checked(tag))

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._message(_core.flat_recv, tensors, peer, _checked(tag))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        work = self._message(_core.flat_recv, tensors, None, _checked(tag))

        def take(sender: int) -> None:
            work.sender = self.members.job_ranks.index(sender)

        work.steps[0] = work.steps[0]._replace(take=take)
        return work

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        tag = next(self._barrier_tags)
        monitored_barrier(
            self._rank,
            self._size,
            lambda tensor, peer: self._message(_core.flat_send, [tensor], peer, tag),
            lambda tensor, peer: self._message(_core.flat_recv, [tensor], peer, tag),
            opts.timeout,
            wait_all_ranks,
        )
        self._tracker.finish_collectives()  # All ranks have made these calls.
