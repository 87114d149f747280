"""Ways to shrink a tensor for its reduction."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Callable, Protocol

from .._base.environment import COMPRESSIONS, asked_compression
from .arrays import as_array, library_of


class Compressor(Protocol):
    def compress(self, tensor: Any) -> tuple[Any, Any]: ...
    def decompress(self, tensor: Any, ctx: Any) -> Any: ...


class NoneCompressor:
    """Sends tensors as they are."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class _NarrowingCompressor:
    """The collectives convert as they copy. These methods are for callers of their own."""

    _dtype: str

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        library = library_of(tensor)
        module = library.module
        if tensor.dtype not in (module.float32, module.float64):
            return tensor, None
        return library.cast(tensor, getattr(module, cls._dtype, cls._dtype)), tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor if ctx is None else library_of(tensor).cast(tensor, ctx)


class FP16Compressor(_NarrowingCompressor):
    """Sends float32 and float64 tensors as float16."""

    _dtype = "float16"


class BF16Compressor(_NarrowingCompressor):
    """Sends float32 and float64 tensors as bfloat16, which has float32's range."""

    _dtype = "bfloat16"


class Int8Compressor(NoneCompressor):
    """Sends sums between hosts as 8-bit integers in scaled blocks. Only a collective can."""


class Int4Compressor(NoneCompressor):
    """The same with 4 bits."""


class Compression:
    """The values for `compression=`. Any object with the same two methods will do."""

    none: Compressor = NoneCompressor
    fp16: Compressor = FP16Compressor
    bf16: Compressor = BF16Compressor
    int8: Compressor = Int8Compressor
    int4: Compressor = Int4Compressor


_BUILT_IN = [getattr(Compression, name) for name in COMPRESSIONS]


def wire_of(compression: Compressor) -> int | None:
    """The core's number for a built-in compressor, or None for the program's own."""
    for wire, built_in in enumerate(_BUILT_IN):
        if compression is built_in:
            return wire
    if not hasattr(compression, "compress"):
        raise TypeError(
            f"compression is {compression!r}; use Compression.fp16, .bf16, .int8, .int4 or .none"
        )
    return None


def is_by_element(compression: Compressor) -> bool:
    """Whether a value's result does not depend on its neighbours, so that tensors may be joined."""
    return compression in (Compression.none, Compression.fp16, Compression.bf16)


def quantizes(compression: Compressor) -> bool:
    return compression in (Compression.int8, Compression.int4)


def for_gradients(given: Compressor) -> Compressor:
    """What the job was started with, in place of any compressor but the program's own."""
    is_built_in, asked = wire_of(given) is not None, asked_compression()
    return getattr(Compression, asked) if asked and is_built_in else given


def compressed(compression: Compressor, tensor: Any, reduce: Callable[[Any, int], Any]) -> Any:
    """`reduce(tensor, wire)` under `compression`."""
    wire = wire_of(compression)
    if wire is not None:
        return reduce(tensor, wire)
    packed, context = compression.compress(as_array(tensor))
    return compression.decompress(reduce(packed, 0), context)


def all_compressed(
    compression: Compressor, tensors: Iterable[Any], reduce: Callable[[list[Any], int], Any]
) -> list[Any]:
    """`reduce(tensors, wire)` under `compression`."""
    wire = wire_of(compression)
    if wire is not None:
        return list(reduce(list(tensors), wire))
    packed = [compression.compress(as_array(tensor)) for tensor in tensors]
    reduced = reduce([tensor for tensor, _ in packed], 0)
    return [compression.decompress(each, context) for each, (_, context) in zip(reduced, packed)]
