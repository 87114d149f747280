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
from .._comm.refusals import Place, keeps_place
from ._layout import is_channels_last, layout_of


def _other_dimensions(values: Tensor) -> list[int]:
    return [0, *range(2, values.dim())]


def _per_channel(vector: Tensor, values: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (values.dim() - 2))


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _statistics(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's count, mean and variance over all ranks, in float64."""
    count = values.numel() // max(values.shape[1], 1)
    # A row for each rank. Summing squares instead would lose the variance of a channel that lies
    # far from zero.
    everyone = values.new_zeros((rf.size(), 3, values.shape[1]), dtype=torch.float64)
    if count:
        mine = everyone[rf.rank()]
        mine[0] = count
        if values.is_cuda:
            mine[1], mine[2] = torch.batch_norm_update_stats(values, None, None, 0)
        else:
            mine[2], mine[1] = torch.var_mean(
                _widened(values), _other_dimensions(values), correction=0
            )
    rf.allreduce_(everyone, name=BATCH_NORM, op=rf.Sum)
    counts, means, variances = everyone.unbind(1)
    total = counts.sum(0)
    shares = counts / total.clamp(min=1)
    mean = (shares * means).sum(0)
    return total, mean, (shares * (variances + (means - mean).square())).sum(0)


def _means(of_weight: Tensor, of_bias: Tensor, total: Tensor) -> Tensor:
    """Over all ranks' values."""
    sums = torch.stack([of_weight, of_bias])
    rf.allreduce_(sums, name=f"{BATCH_NORM}.grad", op=rf.Sum)
    return sums / total


def _as_wanted(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    pairs = zip((*gradients, None, None, None), ctx.needs_input_grad)
    return tuple(gradient if wanted else None for gradient, wanted in pairs)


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
            slope, offset = (_per_channel(row, values) for row in _means(of_weight, of_bias, total))
            of_values = normal.mul_(-slope).add_(gradient).sub_(offset)
            of_values = of_values.mul_(_per_channel(scale, values))
        return _as_wanted(ctx, of_values, of_weight, of_bias)


class _NormalizeOnGpu(torch.autograd.Function):
    """The same in torch's fused kernels, which read halves as they are, but take no empty batch."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weight: Tensor | None, bias: Tensor | None, *statistics: Tensor
    ) -> Tensor:
        wide = torch.promote_types(values.dtype, torch.float32)
        weight, bias = (None if each is None else each.to(wide) for each in (weight, bias))
        total, mean, inverse_deviation = (each.to(wide) for each in statistics)
        ctx.layout = layout_of(values.dim(), is_channels_last(values))
        values = values.contiguous(memory_format=ctx.layout)
        ctx.save_for_backward(values, mean, inverse_deviation, weight, total)
        return torch.batch_norm_elemt(values, weight, bias, mean, inverse_deviation, 0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, mean, inverse_deviation, weight, total = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=ctx.layout)
        given = gradient, values, mean, inverse_deviation, weight
        of_bias, centred, _, _ = torch.batch_norm_backward_reduce(*given, True, False, False)
        of_weight, of_values = centred * inverse_deviation, None
        if ctx.needs_input_grad[0]:
            slope, offset = _means(of_weight, of_bias, total)
            sums = offset, slope / inverse_deviation
            count = values.new_ones(1, dtype=torch.int32)  # They are divided by it already.
            of_values = torch.batch_norm_backward_elemt(*given, *sums, count)
        return _as_wanted(ctx, of_values, of_weight, of_bias)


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

    @keeps_place(lambda _: Place("allreduce", BATCH_NORM))
    def _normalize_together(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        if input.shape[1] != self.num_features and (self.affine or self.track_running_stats):
            raise ValueError(f"expected {self.num_features} channels (got {input.shape[1]})")
        with torch.no_grad():
            total, mean, variance = _statistics(input)
            if self.track_running_stats:
                self._track(total, mean, variance)
        function = _NormalizeOnGpu if input.is_cuda and input.numel() else _Normalize
        output: Tensor = function.apply(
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
