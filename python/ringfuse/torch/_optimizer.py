"""Wraps an optimizer, so that it steps on the gradients of all ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim import Optimizer

import ringfuse as rf
from ringfuse import Average, Compression, ProcessSet, global_process_set

from .._adapter import gradients as options
from .._adapter.gradients import Reduction, is_shared
from .._adapter.names import new_scope
from .._comm.compression import Compressor
from .._comm.join import replicas
from .._comm.process_sets import registered_set
from . import _adasum
from ._broadcast import broadcast_parameters, send_optimizer_state
from ._parameters import given_names, list_parameters, name_parameters
from ._reducer import Reducer


class _Distribution:
    """All that the wrapper adds to an optimizer. It is one attribute, so that no names clash."""

    def __init__(
        self,
        optimizer: Optimizer,
        names: dict[Tensor, str],
        scope: str | None,
        reduction: Reduction,
        sparse_as_dense: bool,
        passes: int,
    ) -> None:
        owner: Any = weakref.proxy(optimizer)  # With no cycle, all ranks free it at the same point.
        self.name_parameters = functools.partial(name_parameters, owner, names)
        if scope is None:
            scope = new_scope(self.name_parameters().values(), reduction.process_set)
        self.scope, self.reduction, self.sparse_as_dense = scope, reduction, sparse_as_dense
        self.original: Optimizer | None = None
        self.skipping = False
        listing = functools.partial(list_parameters, owner)
        self.reducer = Reducer(
            scope, reduction, sparse_as_dense, passes, listing, self.name_parameters
        )
        self.track_parameters()
        self._owner, self.steps, self._has_caught_up = owner, 0, False
        if reduction.process_set is global_process_set:
            replicas[scope] = self

    def catch_up(self, root_rank: int) -> None:
        """After a join: takes the weights and the state of the rank that trained longest."""
        broadcast_parameters([(name, p) for p, name in self.name_parameters().items()], root_rank)
        send_optimizer_state(self._owner, root_rank)
        self._has_caught_up = True

    def check_rates(self) -> None:
        """A scheduler that counts steps is still behind on the ranks that joined early."""
        if not self._has_caught_up:
            return
        rates = [float(group.get("lr") or 0) for group in self._owner.param_groups]
        name = f"{self.scope}.rates"
        highest, minus_lowest = rf.allreduce([rates, [-r for r in rates]], name=name, op=rf.Max)
        if (highest != -minus_lowest).any():
            raise ValueError(
                f"since a join, the ranks' learning rates run from {-minus_lowest} to {highest}, "
                "so their weights would drift apart. After join, give every rank the scheduler's "
                "state_dict from the rank that join returns"
            )

    @property
    def combines_steps(self) -> bool:
        return self.reduction.op == rf.Adasum and is_shared(self.reduction.process_set)

    def track_parameters(self) -> None:
        if not self.combines_steps:
            self.reducer.track_parameters()


class _Distributed(Optimizer):
    """Goes before the wrapped optimizer's class."""

    _distribution: _Distribution

    @property
    def _parameter_names(self) -> dict[Tensor, str]:
        return self._distribution.name_parameters()

    @property
    def backward_passes_per_step(self) -> int:
        return self._distribution.reducer.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler reads this before it looks for overflows, which all ranks must see alike."""
        if not self._distribution.skipping:
            self._distribution.reducer.finish_passes()
        inherited = getattr(super(), "_step_supports_amp_scaling", False)
        return bool(vars(self).get("_step_supports_amp_scaling", inherited))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        vars(self)["_step_supports_amp_scaling"] = value

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Changes how many backward passes add up before a reduction, and counts from 0."""
        self._distribution.reducer.passes_per_step = options.checked_passes(passes)
        self._distribution.reducer.restart()

    @_disable_dynamo  # Unlike the public form, this does not import the compiler.
    def synchronize(self) -> None:
        """Leaves every rank with the same, reduced gradients."""
        options.check_registered(self._distribution.reduction.process_set)
        if not self._distribution.combines_steps:
            self._distribution.reducer.synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Within this, `step` takes the gradients as they are."""
        distribution = self._distribution
        if distribution.combines_steps:
            raise AssertionError("skip_synchronize() is not supported with op=Adasum")
        before, distribution.skipping = distribution.skipping, True
        try:
            yield
        finally:
            distribution.skipping = before

    def step(self, *args: Any, **kwargs: Any) -> Any:
        distribution = self._distribution
        if distribution.combines_steps:
            step = functools.partial(super().step, *args, **kwargs)
            names, reduction = self._parameter_names, distribution.reduction
            loss = _adasum.adasum_step(step, names, reduction, distribution.scope)
        else:
            if args and callable(args[0]):
                args = (_reducing(self, args[0]), *args[1:])
            elif callable(kwargs.get("closure")):
                kwargs["closure"] = _reducing(self, kwargs["closure"])
            elif not distribution.skipping:
                if distribution.reducer.synchronized:
                    warnings.warn(_SYNCHRONIZED_TWICE, stacklevel=2)
                self.synchronize()
            distribution.check_rates()
            loss = super().step(*args, **kwargs)
        distribution.reducer.stepped()
        distribution.steps += 1
        _tell_schedulers(distribution.original)
        return loss

    step.hooked = True  # type: ignore[attr-defined]  # The inherited step runs torch's hooks.

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._distribution.reducer.restart(gradients_dropped=True)
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._distribution.track_parameters()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._distribution.reducer.restart()
        super().load_state_dict(*args, **kwargs)
        original = self._distribution.original
        if original is not None:  # A scheduler may have been given that one.
            original.state, original.param_groups = self.state, self.param_groups

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        distribution, reduction = self._distribution, self._distribution.reduction
        state = {k: v for k, v in self.__getstate__().items() if k not in _NOT_COPIED}
        is_global = reduction.process_set is global_process_set
        return _restore, (
            type(self).__bases__[1],
            state,
            list(self._parameter_names.items()),
            f"{distribution.scope}.copy",
            dataclasses.replace(reduction, process_set=None),  # type: ignore[arg-type]
            None if is_global else reduction.process_set.ranks,
            distribution.sparse_as_dense,
            self.backward_passes_per_step,
        )


# A scheduler puts a `step` on the instance, which is bound to that instance.
_NOT_COPIED = ("step", "_distribution")
_SYNCHRONIZED_TWICE = (
    "optimizer.step() called without optimizer.skip_synchronize() after optimizer.synchronize(), "
    "so edited gradients may be averaged again. "
    "Call step() within `with optimizer.skip_synchronize():`."
)


def _reducing(optimizer: _Distributed, closure: Callable[[], Any]) -> Callable[[], Any]:
    distribution = optimizer._distribution
    reduction = distribution.reduction

    def evaluate() -> Any:
        loss = closure()
        if not distribution.skipping and not distribution.reducer.synchronized:
            optimizer.synchronize()
        distribution.reducer.expect_new_gradients()
        # It searches by the loss, so ranks would part ways if they saw different ones.
        if isinstance(optimizer, torch.optim.LBFGS) and is_shared(reduction.process_set):
            name, op = f"{distribution.scope}.loss", reduction.op
            return rf.allreduce(loss, name=name, op=op, process_set=reduction.process_set)
        return loss

    return evaluate


def _tell_schedulers(original: Any) -> None:
    """One that was made before the wrapping watches the original, and warns if it never steps."""
    if original is not None and "step" in vars(original):
        original._opt_called = True
        original._step_count = getattr(original, "_step_count", 0) + 1  # Before torch 2.4.


@functools.cache
def _subclass(base: type) -> type[_Distributed]:
    # Lightning knows a wrapped optimizer by the word "horovod" in its type.
    return type(base.__name__, (_Distributed, base), {"__module__": "horovod.torch.optimizer"})


def _restore(
    base: type,
    state: dict[str, Any],
    names: list[tuple[Tensor, str]],
    scope: str,
    reduction: Reduction,
    ranks: list[int] | None,
    sparse_as_dense: bool,
    passes: int,
) -> Optimizer:
    optimizer = object.__new__(_subclass(base))
    optimizer.__setstate__(state)
    process_set = global_process_set if ranks is None else registered_set(ranks)
    reduction = dataclasses.replace(reduction, process_set=process_set)
    optimizer._distribution = _Distribution(
        optimizer, dict(names), scope, reduction, sparse_as_dense, passes
    )
    return optimizer


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns an optimizer of the same kind that steps on the gradients of all ranks.

    It shares the state and the parameter groups of `optimizer`. Gradients are reduced in buckets
    during every `backward_passes_per_step`-th backward pass, and are complete when that returns.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}"
        )
    if isinstance(optimizer, _Distributed):
        raise ValueError("the optimizer is a DistributedOptimizer already")
    if rf.size() > 1 and op == rf.Adasum:
        _adasum.check_ranks(process_set, optimizer)
    passes = options.checked_passes(backward_passes_per_step)
    reduction = options.checked_reduction(op, gradient_predivide_factor, compression, process_set)
    options.check_registered(process_set)
    options.check_groups(groups, num_groups, torch.is_tensor)
    names = {}
    if named_parameters is not None:
        names = given_names(named_parameters, list_parameters(optimizer))

    base: type = type(optimizer)
    wrapped = object.__new__(_subclass(base))
    vars(wrapped).update({k: v for k, v in vars(optimizer).items() if k not in _NOT_COPIED})
    wrapped._distribution = _Distribution(wrapped, names, None, reduction, sparse_as_dense, passes)
    wrapped._distribution.original = optimizer
    return wrapped
