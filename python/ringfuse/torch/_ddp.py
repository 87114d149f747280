"""Compresses the gradients of torch's own `DistributedDataParallel`."""

# DDP checks a hook's annotations, so they must not be strings.

import functools
import inspect
import warnings
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from .._base.environment import COMPRESSION_VARIABLE, asked_compression
from .._capture.patching import wrap
from .._comm.compression import Compression, Compressor, for_gradients, quantizes, wire_of

Hook = Callable[[Any, Any], Future[Tensor]]

# Nothing hides the last bucket's transfer, and DDP's 25 MiB take 55 ms as int8 at 1 Gbit/s.
QUANTIZED_BUCKET_MIB = 2
_HOOK_NAME = "ringfuse_compression_hook"


def compression_hook(compression: Compressor) -> Hook:
    """For `model.register_comm_hook(group, hook)`, where a `group` of None is the default one.

    It averages the gradients through Ringfuse, whichever back end the group has.
    """
    from ._distributed.joining import calls_among

    wire = wire_of(for_gradients(compression))
    if wire is None:
        raise ValueError("compression_hook takes only Ringfuse's own kinds of compression")
    _guard_joins()

    def ringfuse_compression_hook(group: Any, bucket: dist.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
        buffer = bucket.buffer()
        calls = calls_among(group or dist.distributed_c10d._get_default_group(), buffer.device)
        # Each gradient goes as a tensor, so that a large one does not set a small one's scale. But
        # DDP's views of complex gradients do not cover them.
        is_real = not buffer.is_sparse and not any(map(torch.is_complex, bucket.parameters()))
        work = calls.average(buffer, bucket.gradients() if is_real else [], wire)
        return work.get_future().then(lambda done: done.value()[0])

    return ringfuse_compression_hook


def _hook_of(model: DistributedDataParallel) -> str:
    """Its name, or an empty one."""
    return str(model._get_ddp_logging_data().get("comm_hook", ""))  # type: ignore[no-untyped-call]


def _is_asked() -> bool:
    return asked_compression() not in ("", "none")


def _checked_join(original: Any, model: DistributedDataParallel, **options: Any) -> Any:
    hook = _hook_of(model)
    is_compressed = hook.endswith(_HOOK_NAME) if hook else _is_asked()
    if is_compressed and not options.get("divide_by_initial_world_size", True):
        raise NotImplementedError(
            f"compression_hook and {COMPRESSION_VARIABLE} cannot serve "
            "join(divide_by_initial_world_size=False), since DDP does not tell a hook how many "
            "ranks are left"
        )
    return original(model, **options)


@functools.cache
def _guard_joins() -> None:
    wrap(DistributedDataParallel, "join_hook", _checked_join)


def _with_small_buckets(original: Any, *args: Any, **kwargs: Any) -> None:
    """It does not bind the arguments, so that DDP itself refuses a wrong one."""
    by_position = list(inspect.signature(original).parameters)[: len(args)]
    is_named = kwargs.get("bucket_cap_mb") is not None or kwargs.get("bucket_cap_mb_list")
    if not is_named and "bucket_cap_mb" not in by_position:
        kwargs["bucket_cap_mb"] = QUANTIZED_BUCKET_MIB
    original(*args, **kwargs)


@_disable_dynamo
def _before_first_pass(original: Any, model: DistributedDataParallel) -> None:
    """DDP calls this until the original has run. A script's own hook comes before it trains."""
    if not torch.is_grad_enabled():
        return
    original(model)
    if own := _hook_of(model):
        if not own.endswith(_HOOK_NAME):
            warnings.warn(
                f"DDP keeps its hook {own}, despite {COMPRESSION_VARIABLE}. "
                "Unset that, since int8 and int4 also change the default size of DDP's buckets",
                stacklevel=1,
            )
        return
    model.register_comm_hook(model.process_group, compression_hook(Compression.none))
    getattr(model, "_comm_hooks", []).clear()  # With it there, the model could not be saved.


def _after_copy(original: Any, model: DistributedDataParallel, state: dict[str, Any]) -> None:
    """A copy has a new reducer, with no hook."""
    original(model, {**state, "_lazy_init_ran": False})


def compress_if_asked() -> None:
    if _is_asked():
        _guard_joins()
        wrap(DistributedDataParallel, "_lazy_init", _before_first_pass)
        wrap(DistributedDataParallel, "__setstate__", _after_copy)
    if quantizes(for_gradients(Compression.none)):
        wrap(DistributedDataParallel, "__init__", _with_small_buckets)
