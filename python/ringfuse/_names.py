"""Names on their way into the engine."""

from __future__ import annotations


def encode_name(name: str | None) -> bytes:
    """UTF-8 that survives a C string in an error message, whatever the name holds."""
    if name is None:
        return b""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    return name.replace("\0", "\\0").encode("utf-8", "backslashreplace")
