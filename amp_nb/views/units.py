"""Numbers and names as people read them. A value that is missing gives empty text."""

import math

from amp_nb.spec.request import format_scale


def number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return ""
    if math.isfinite(value) and 10 ** (digits - 1) <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value:#.{digits}g}".rstrip(".") if value else "0"


def milliseconds(ms: float | None) -> str:
    if ms is None:
        return ""
    return f"{number(ms, 3)} ms" if ms < 999.5 else f"{number(ms / 1000, 3)} s"


def spread(quartiles: tuple[float, float] | None) -> str:
    """The range of the middle half of the step times, in milliseconds."""
    if quartiles is None:
        return ""
    scale, unit = (1, "ms") if quartiles[0] < 999.5 else (1000, "s")
    return f"{number(quartiles[0] / scale, 3)}–{number(quartiles[1] / scale, 3)} {unit}"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def rate(per_second: float | None) -> str:
    if per_second is None:
        return ""
    return number(per_second, 3) if per_second < 1e6 else f"{number(per_second / 1e6, 3)} M"


def size(count: float | None) -> str:
    return _prefixed(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def flops(count: float | None) -> str:
    return _prefixed(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"))


def _prefixed(count: float | None, base: int, units: tuple[str, ...]) -> str:
    if count is None:
        return ""
    power = 0
    while count >= 999.5 and power < len(units) - 1:
        count, power = count / base, power + 1
    return f"{number(count, 3) if power else round(count)} {units[power]}"


def percent(share: float | None) -> str:
    """Rounds to 0% or 100% only when it is exactly that."""
    if share is None:
        return ""
    if 0 < share < 0.005 or 0.995 <= share < 1:
        return "<1%" if share < 0.5 else ">99%"
    return f"{share:.0%}"


def scale(value: float | None) -> str:
    if value is None:
        return ""
    return format_scale(value) if 0 < value < math.inf else str(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shorten(text: str, limit: int) -> str:
    """One line of at most `limit` characters."""
    line = " ".join(text.split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def shorten_path(path: str, limit: int) -> str:
    """The end of a module's path says most."""
    return path if len(path) <= limit else "…" + path[1 - limit :]
