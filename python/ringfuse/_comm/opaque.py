"""Lets the calls that only move bytes take dtypes that the core lacks, such as float8."""

from __future__ import annotations

from typing import Any

from .._core import Result
from .arrays import Library, library_of


class _Opaque(Library):
    """Sends a library's arrays as integers, with the dtype's name for the ranks to compare."""

    def __init__(self, library: Library, dtype_name: str) -> None:
        super().__init__(library.module)
        self._library, self._dtype_name = library, dtype_name

    def export(self, array: Any) -> Any:
        return self._dtype_name, self._library.export(self._library.as_integers(array))

    def export_in_place(self, array: Any) -> Any:
        self._library.check_writable(array)
        return self.export(array)

    def adopt(self, result: Result, like: Any) -> Any:
        integers = self._library.adopt(result, self._library.as_integers(like))
        return self._library.from_integers(integers, like.dtype)


def mover_of(array: Any) -> Library:
    """As `library_of`, for a call that does no arithmetic."""
    library = library_of(array)
    dtype_name = library.opaque_name(array)
    return library if dtype_name is None else _Opaque(library, dtype_name)
