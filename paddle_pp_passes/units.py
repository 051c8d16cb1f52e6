"""Byte sizes as people write and read them."""

import re

from pydantic import ByteSize, TypeAdapter

from paddle_pp_passes.errors import ConfigError

# `ByteSize` gets only the unit. It takes "1,5GB" and "1.GB" for one byte, and refuses "8e9".
_SIZE = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*([kmgt]i?|)b?")


def parse_bytes(size: object) -> int:
    """Read `4096`, `"32MiB"` or `"1.5 GB"` as a count of bytes."""
    if (match := _SIZE.fullmatch(str(size).strip().lower())) is None:
        raise ConfigError(f"{size!r} is not a size; write bytes, or a number and a unit like 32MiB")
    if (number := float(match[1])) < 0:
        raise ConfigError(f"a size cannot be negative, got {size!r}")
    return int(number * TypeAdapter(ByteSize).validate_python(f"1{match[2]}b"))


def format_bytes(count: float) -> str:
    """Write a count of bytes in the largest binary unit that keeps it at 1 or more."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(count) >= 1024**power:
            return f"{count / 1024**power:.2f} {unit}"
    return f"{count:.0f} B"
