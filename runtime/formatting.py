"""Formats counts, durations and sizes for messages."""

from tidegate.runtime.durations import format_duration


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def format_approximate_duration(seconds: float) -> str:
    """Format `seconds` with two or three significant digits.

    >>> [format_approximate_duration(seconds) for seconds in (0.0000004, 0.0000312, 0.25, 4.26, 61.3, 7384)]
    ['0.4µs', '31µs', '250ms', '4.3s', '1m1s', '2h3m']
    """
    if seconds >= 10:
        unit = 1 if seconds < 3600 else 60
        return format_duration(round(seconds / unit) * unit * 1000)
    scale, name = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.2g}'):g}{name}"


def format_byte_size(size: float) -> str:
    """Format `size` bytes with a decimal unit.

    >>> format_byte_size(512), format_byte_size(2_500_000)
    ('512 B', '2.5 MB')
    """
    power = min(4, (len(str(int(size))) - 1) // 3)
    return f"{size / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
