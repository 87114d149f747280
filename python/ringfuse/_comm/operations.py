"""Submits operations to the core. The public collectives and the framework adapters share this.

Each function returns its output if `blocking`, and otherwise a handle for `synchronize`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from .. import _core
from .._core import Communicator, Handle, Result, encode_name
from .arrays import HasLazySign, Library, as_array, library_of
from .handles import conclude
from .opaque import mover_of
from .process_sets import ProcessSet, communicator_of, global_process_set
from .reduce_ops import Adasum, Max, Min

NEW, IN_PLACE = False, True
ASYNC, BLOCKING = False, True

# For each tensor of an operation, the variables whose gradients it holds and their element counts.
Contents = Sequence[Sequence[tuple[Any, int]]]
# They see the inputs that ranks are about to combine, with the name and the process set.
watchers: list[Callable[[Sequence[Any], str | None, ProcessSet, Contents], None]] = []


def show(
    tensors: Sequence[Any],
    name: str | None,
    op: int | None,
    process_set: ProcessSet,
    contents: Contents = (),
) -> None:
    if op not in (Min, Max):  # Where an infinity is the usual way to abstain.
        for watcher in watchers:
            watcher(tensors, name, process_set, contents)


def _reducing(op: int, process_set: ProcessSet) -> Communicator:
    communicator = communicator_of(process_set)
    if op == Adasum and process_set.process_set_id != 0:
        raise NotImplementedError("Adasum runs on the global process set only")
    return communicator


def _adopt(origin: tuple[Library, Any], result: Result) -> Any:
    library, like = origin
    return library.adopt(result, like)


def _export(tensor: Any) -> Any:
    return library_of(tensor).export(tensor)


def export_in_place(tensor: Any) -> Any:
    return library_of(tensor).export_in_place(tensor)


def _export_out(out: Any, find_library: Callable[[Any], Library] = mover_of) -> Any:
    try:
        return None if out is None else find_library(out).export_in_place(out)
    except HasLazySign:
        raise ValueError("out is a conjugate or negative view; resolve it first") from None


def as_rank(rank: int, what: str = "root rank") -> int:
    if abs(number := operator.index(rank)) >= 1 << 31:
        raise ValueError(f"invalid {what} {number}")
    return number


def _job_rank() -> int:
    return communicator_of(global_process_set).rank()


class Operand:
    """A tensor that is reduced or broadcast, and where its output goes."""

    __slots__ = ("library", "output", "source", "target", "tensor")

    def __init__(
        self,
        tensor: Any,
        in_place: bool,
        sharer: Communicator | None = None,
        find_library: Callable[[Any], Library] = library_of,
    ) -> None:
        self.tensor = tensor = tensor if in_place else as_array(tensor)
        library: Any = find_library(tensor)
        self.library = library
        if in_place:
            self.output = tensor
            self.target: Any
            try:
                self.source, self.target = library.export_in_place(tensor), True
            except HasLazySign:  # A copy of its values goes in, and `finish` mends the sign.
                self.source = library.export(tensor)
                self.target = library.export(library.without_sign(tensor))
            return
        if sharer is None and (copy := library.working_copy(tensor)) is not None:
            self.output, self.source, self.target = copy, library.export(copy), True
            return
        self.source = library.export(tensor)
        rows = None
        if sharer is not None and getattr(tensor, "ndim", 0) > 0:
            rows = sharer.share_of(tensor.shape[0])
        self.output = library.empty_like(tensor, rows)
        self.target = None if self.output is None else library.export_output(self.output)

    def finish(self, result: Result | None = None) -> Any:
        if result is not None:
            return self.library.adopt(result, self.tensor)
        if self.output is self.tensor and self.target is not True:
            self.library.restore_sign(self.tensor)
        return self.output


class _Recycling(Operand):
    """Takes the memory of its last result, if that is free. New pages cost more than a sum."""

    __slots__ = ("index", "spares")

    def __init__(self, tensor: Any, spares: dict[int, Result], index: int) -> None:
        super().__init__(tensor, NEW)
        self.spares, self.index = spares, index
        spare = spares.pop(index, None)
        if self.target is None and spare is not None and not spare.is_shared():
            self.target = spare

    def finish(self, result: Result | None = None) -> Any:
        if self.output is not None:
            return self.output
        filled: Any = result or self.target
        output = self.library.adopt(filled, self.tensor)
        self.spares[self.index] = filled
        return output


def _run(method: Any, operand: Operand, blocking: bool, *arguments: Any) -> Any:
    handle, result = method(operand.source, operand.target, blocking, *arguments)
    if handle is None:
        return operand.finish(result)
    return conclude(handle, False, lambda: operand.finish(result))


def _run_group(
    method: Any, operands: list[Operand], blocking: bool, options: Any, container: Any
) -> Any:
    sources, targets = [each.source for each in operands], [each.target for each in operands]
    handle, results = method(sources, targets, blocking, options)

    def outputs() -> Any:
        return container([each.finish(result) for each, result in zip(operands, results)])

    return conclude(handle, blocking, outputs)


def allreduce(
    tensor: Any,
    in_place: bool,
    blocking: bool,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    wire: int = 0,
    bucket: bool = False,
) -> Any:
    communicator = _reducing(op, process_set)
    options = name, op, prescale, postscale, wire, bucket
    if watchers:
        show([tensor], name, op, process_set)
    if not in_place:
        tensor = as_array(tensor)
        library = library_of(tensor)
        if (copy := library.working_copy(tensor)) is not None:
            return _core.allreduce(communicator, copy, True, blocking, options, copy, _export)
        target = library.empty_like(tensor)
        output = MethodType(_adopt, (library, tensor)) if target is None else target
        return _core.allreduce(communicator, tensor, target, blocking, options, output, _export)
    try:
        return _core.allreduce(
            communicator, tensor, True, blocking, options, tensor, export_in_place
        )
    except HasLazySign:
        operand = Operand(tensor, IN_PLACE)
    return _core.allreduce(
        communicator, operand.source, operand.target, blocking, options, operand.finish, None
    )


def grouped_allreduce(
    tensors: list[Any],
    in_place: bool,
    blocking: bool,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    wire: int = 0,
    bucket: bool = False,
    spares: dict[int, Result] | None = None,
    contents: Contents = (),
) -> Any:
    """`wire` is from `wire_of`. A `bucket` fuses with no other operation.

    `spares` starts empty, and keeps memory between calls whose shapes and dtypes are the same.
    """
    communicator = _reducing(op, process_set)
    options = name, op, prescale, postscale, wire, bucket
    if watchers:
        show(tensors, name, op, process_set, contents)
    if in_place:
        try:
            return _core.grouped_allreduce_in_place(
                communicator, tensors, blocking, options, export_in_place
            )
        except HasLazySign:
            pass
    operands = [
        Operand(tensor, in_place) if spares is None else _Recycling(tensor, spares, index)
        for index, tensor in enumerate(tensors)
    ]
    return _run_group(communicator.grouped_allreduce, operands, blocking, options, tuple)


def reducescatter(
    tensor: Any,
    blocking: bool,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    wire: int = 0,
    out: Any = None,
) -> Any:
    communicator = _reducing(op, process_set)
    options = name, op, prescale, postscale, wire, False
    if watchers:
        show([tensor], name, op, process_set)
    method = communicator.reducescatter
    if out is None:
        return _run(method, Operand(tensor, NEW, communicator), blocking, options)
    handle, _ = method(_export(as_array(tensor)), _export_out(out, library_of), blocking, options)
    return conclude(handle, blocking, lambda: out)


def reduce(
    tensor: Any,
    in_place: bool,
    blocking: bool,
    root_rank: int,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
) -> Any:
    communicator, root = _reducing(op, process_set), as_rank(root_rank)
    options = name, op, prescale, postscale, 0, False
    if watchers:
        show([tensor], name, op, process_set)
    if root == _job_rank():
        return _run(communicator.reduce, Operand(tensor, in_place), blocking, options, root)
    handle, _ = communicator.reduce(_export(as_array(tensor)), False, blocking, options, root)
    return conclude(handle, blocking, lambda: tensor if in_place else None)


def grouped_reducescatter(
    tensors: list[Any],
    blocking: bool,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    wire: int = 0,
) -> Any:
    communicator = _reducing(op, process_set)
    options = name, op, prescale, postscale, wire, False
    if watchers:
        show(tensors, name, op, process_set)
    operands = [Operand(tensor, False, communicator) for tensor in tensors]
    return _run_group(communicator.grouped_reducescatter, operands, blocking, options, list)


def broadcast(
    tensor: Any,
    in_place: bool,
    blocking: bool,
    root_rank: int,
    name: str | None,
    process_set: ProcessSet,
) -> Any:
    method = communicator_of(process_set).broadcast
    operand = Operand(tensor, in_place, find_library=mover_of)
    return _run(method, operand, blocking, encode_name(name), as_rank(root_rank))


def _with_library(tensor: Any) -> tuple[Any, Library]:
    tensor = as_array(tensor)
    # A scalar is refused, but its bytes could pass for rows.
    return tensor, (mover_of if getattr(tensor, "ndim", 1) else library_of)(tensor)


def _start_rows(
    method: Any, tensor: Any, out: Any, name: str | None, *arguments: Any
) -> tuple[Handle, Callable[[], Any]]:
    """For a collective that moves rows: its handle, and the function that gives its output."""
    tensor, library = _with_library(tensor)
    handle = method(library.export(tensor), _export_out(out), encode_name(name), *arguments)
    return handle, lambda: library.adopt(handle.result(0), tensor) if out is None else out


def allgather(
    tensor: Any, blocking: bool, name: str | None, process_set: ProcessSet, out: Any = None
) -> Any:
    handle, output = _start_rows(communicator_of(process_set).allgather, tensor, out, name)
    return conclude(handle, blocking, output)


def counted_allgather(tensor: Any, process_set: ProcessSet) -> Any:
    """A handle whose output is a pair: the rows, and a list of their number from each rank."""
    handle, output = _start_rows(communicator_of(process_set).allgather, tensor, None, None)
    return conclude(handle, ASYNC, lambda: (output(), handle.rows_by_rank(0)))


def grouped_allgather(
    tensors: list[Any],
    blocking: bool,
    name: str | None,
    process_set: ProcessSet,
    allow_join: bool = False,
) -> Any:
    """With `allow_join`, ranks that have joined give no rows. That is for sums in disguise."""
    if watchers and allow_join:
        show(tensors, name, None, process_set)
    pairs = [_with_library(tensor) for tensor in tensors]
    sources = [library.export(tensor) for tensor, library in pairs]
    handle = communicator_of(process_set).grouped_allgather(sources, encode_name(name), allow_join)

    def outputs() -> tuple[Any, ...]:
        return tuple(
            library.adopt(handle.result(index), tensor)
            for index, (tensor, library) in enumerate(pairs)
        )

    return conclude(handle, blocking, outputs)


def _as_counts(splits: Any) -> list[int] | None:
    if splits is None:
        return None
    try:
        counts = list(map(operator.index, getattr(splits, "tolist", lambda: splits)()))
    except TypeError:
        raise ValueError("splits must be a list or a 1-D tensor of whole numbers") from None
    if any(abs(count) >= 1 << 63 for count in counts):
        raise ValueError(f"the splits {counts} are too large")
    return counts


def alltoall(
    tensor: Any,
    splits: Any,
    blocking: bool,
    name: str | None,
    process_set: ProcessSet,
    out: Any = None,
) -> Any:
    """The output is a pair: the rows that came, and their number from each rank."""
    method, library = communicator_of(process_set).alltoall, library_of(as_array(tensor))
    handle, output = _start_rows(method, tensor, out, name, _as_counts(splits))
    return conclude(
        handle, blocking, lambda: (output(), library.counts(handle.rows_by_rank(0), splits))
    )


def gather(
    tensor: Any, blocking: bool, root_rank: int, name: str | None, process_set: ProcessSet, out: Any
) -> Any:
    method, root = communicator_of(process_set).gather, as_rank(root_rank)
    is_root = root == _job_rank()
    handle, output = _start_rows(method, tensor, out if is_root else None, name, root)
    return conclude(handle, blocking, output if is_root else lambda: None)


def scatter(
    tensor: Any,
    blocking: bool,
    root_rank: int,
    splits: Any,
    name: str | None,
    process_set: ProcessSet,
    out: Any,
) -> Any:
    method = communicator_of(process_set).scatter
    handle, output = _start_rows(method, tensor, out, name, as_rank(root_rank), _as_counts(splits))
    return conclude(handle, blocking, output)
