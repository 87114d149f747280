"""Batch normalization over the batches of all ranks."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm

import ringfuse as rf

from .._adapter.names import BATCH_NORM
from .._comm.operations import grouped_allgather
from .._comm.refusals import Place, keeps_place


def _other_dimensions(values: Tensor) -> list[int]:
    return [0, *range(2, values.dim())]


def _per_channel(vector: Tensor, values: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (values.dim() - 2))


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _statistics(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's count, mean and variance over all ranks, in float64."""
    count = values.numel() // max(values.shape[1], 1)
    mine = values.new_zeros((1, 3, values.shape[1]), dtype=torch.float64)
    if count:
        mine[0, 0].fill_(count)
        mine[0, 2], mine[0, 1] = torch.var_mean(
            _widened(values), _other_dimensions(values), correction=0
        )
    # Summing squares instead would lose the variance of a channel that lies far from zero.
    [everyone] = grouped_allgather([mine], True, BATCH_NORM, rf.global_process_set, allow_join=True)
    counts, means, variances = everyone.unbind(1)
    total = counts.sum(0)
    shares = counts / total.clamp(min=1)
    mean = (shares * means).sum(0)
    return total, mean, (shares * (variances + (means - mean).square())).sum(0)


class _Normalize(torch.autograd.Function):
    """Its backward accounts for how the statistics depend on every rank's values."""

    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        total: Tensor,
        mean: Tensor,
        inverse_deviation: Tensor,
    ) -> Tensor:
        wide = _widened(values)
        total, mean, inverse_deviation = (
            v.to(wide.dtype) for v in (total, mean, inverse_deviation)
        )
        scale = inverse_deviation if weight is None else inverse_deviation * weight
        ctx.save_for_backward(values, total, mean, inverse_deviation, scale)
        output = (wide - _per_channel(mean, wide)).mul_(_per_channel(scale, wide))
        if bias is not None:
            output.add_(_per_channel(bias, wide))
        return output.to(values.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, total, mean, inverse_deviation, scale = ctx.saved_tensors
        gradient, dimensions = _widened(gradient), _other_dimensions(values)
        normal = _widened(values) - _per_channel(mean, values)
        normal.mul_(_per_channel(inverse_deviation, values))
        of_weight, of_bias = (gradient * normal).sum(dimensions), gradient.sum(dimensions)
        of_values = None
        if ctx.needs_input_grad[0]:
            sums = torch.stack([of_weight, of_bias])
            rf.allreduce_(sums, name=f"{BATCH_NORM}.grad", op=rf.Sum)
            slope, offset = (_per_channel(row, values) for row in sums / total)
            of_values = normal.mul_(-slope).add_(gradient).sub_(offset)
            of_values = of_values.mul_(_per_channel(scale, values))
        gradients = of_values, of_weight, of_bias, None, None, None
        return tuple(g if wanted else None for g, wanted in zip(gradients, ctx.needs_input_grad))


class SyncBatchNorm(_BatchNorm):
    """Batch normalization whose training statistics cover all ranks, on any device.

    The ranks' batches may differ in size, or be empty. In evaluation, and on one rank, it is plain
    batch normalization.
    """

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or rf.size() == 1:
            return super().forward(input)
        return self._normalize_together(input)

    @keeps_place(lambda _: Place("grouped_allgather", BATCH_NORM))
    def _normalize_together(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        if input.shape[1] != self.num_features and (self.affine or self.track_running_stats):
            raise ValueError(f"expected {self.num_features} channels (got {input.shape[1]})")
        with torch.no_grad():
            total, mean, variance = _statistics(input)
            if self.track_running_stats:
                self._track(total, mean, variance)
        output: Tensor = _Normalize.apply(
            input, self.weight, self.bias, total, mean, (variance + self.eps).rsqrt()
        )
        return output

    def _track(self, total: Tensor, mean: Tensor, variance: Tensor) -> None:
        if self.running_mean is None or self.running_var is None:
            return
        assert self.num_batches_tracked is not None
        batches = self.num_batches_tracked.add_(1)
        share = (total > 0).double() * (
            1 / batches.double() if self.momentum is None else self.momentum
        )
        unbiased = variance * total / (total - 1).clamp(min=1)
        for running, latest in (self.running_mean, mean), (self.running_var, unbiased):
            running.copy_(running.double().lerp(latest, share))

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module) -> nn.Module:
        """Replaces the batch normalizations within `module`, and returns it or its replacement.

        The new layers keep the parameters and buffers of the old, so optimizers stay valid.
        """
        if isinstance(module, _BatchNorm) and not isinstance(module, cls):
            if type(module).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
                return cls._replacing(module)
            message = f"{type(module).__name__} has a forward of its own, and is not converted"
            warnings.warn(message, stacklevel=2)
        for name, child in module._modules.items():
            if child is not None:
                module._modules[name] = cls.convert_sync_batchnorm(child)
        return module

    @classmethod
    def _replacing(cls, old: _BatchNorm) -> SyncBatchNorm:
        if isinstance(old, nn.modules.lazy.LazyModuleMixin):
            raise ValueError(f"run the model once, so that {type(old).__name__} knows its size")
        new = cls(old.num_features, old.eps, old.momentum, old.affine, old.track_running_stats)
        for name in "weight", "bias", "running_mean", "running_var", "num_batches_tracked":
            setattr(new, name, getattr(old, name))
        return new.train(old.training)
