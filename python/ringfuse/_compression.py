"""Ways to shrink a tensor for its allreduce."""

from __future__ import annotations

from typing import Any, Protocol

from ._arrays import as_array, namespace_of


class Compressor(Protocol):
    def compress(self, tensor: Any) -> tuple[Any, Any]: ...
    def decompress(self, tensor: Any, ctx: Any) -> Any: ...


def compress(compression: Compressor, tensor: Any) -> tuple[Any, Any]:
    if not hasattr(compression, "compress"):
        raise TypeError(f"compression is {compression!r}; use Compression.none or Compression.fp16")
    return compression.compress(as_array(tensor))


class NoneCompressor:
    """Sends tensors as they are."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class FP16Compressor:
    """Sends float32 and float64 tensors as float16."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        library = namespace_of(tensor)
        if tensor.dtype not in (library.float32, library.float64):
            return tensor, None
        return library.asarray(tensor, dtype=library.float16), tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor if ctx is None else namespace_of(tensor).asarray(tensor, dtype=ctx)


class Compression:
    """The values for `compression=`. Any object with the same two methods will do."""

    none: Compressor = NoneCompressor
    fp16: Compressor = FP16Compressor
