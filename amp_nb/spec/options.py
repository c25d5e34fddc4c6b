"""Parses the words after `%amp` and `%%amp`."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from amp_nb.spec.errors import AmpError, did_you_mean
from amp_nb.spec.request import (
    CHECKS,
    DEVICES,
    PRECISIONS,
    REPEATABLE,
    SWITCHES,
    Request,
    canonical_precision,
    flag_for,
    positive_count,
)

CELL_VERBS = ("compare", "tune", "debug", "export")
LINE_VERBS = ("info", "dtypes", "ops", "hlo", "why", "time", "memory", "history")

# The part of the help that the magic and the command line share.
OPTIONS_HELP = """\
PRECISION: auto, fp32, bf16, fp16, 16, bf16-true, fp16-true, fp16-master, fp8 or fp64

--device cpu|cuda|mps|xla    override detection
--scope auto|cell|model      where 16 bits start: at a weight, everywhere, or inside modules
--outputs fp32|raw           what an outermost module call returns
--loss-scale dynamic|off|N   fp16 only; N is a fixed power of two
--keep-fp32 PATTERN          modules, by name, glob or class, that run in fp32; may repeat
--fp32-ops PATTERN           modules whose own ops run in fp32, but not their children; may repeat
--no-check                   do not compare the model's results with fp32's
--no-heal                    check and warn, but apply no cure
--env NAME=VALUE             an environment flag for this run; may repeat
--tf32, --channels-last, --fused, --cudnn-benchmark, --compile
                             speed settings, undone when the run ends
--workers N                  DataLoaders load in N processes; 0 leaves them alone
--recompute                  save memory by recomputing the repeated blocks in backward
--emulate                    16-bit rounding on fp32 kernels, to preview other hardware
--quiet                      no live view and no summary; warnings still show"""

# Web pages and word processors swap these in when a line is copied.
_TYPOGRAPHY = str.maketrans({"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\xa0": " "})
_BEFORE_COMMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|(?<=\S)#|[^#])*""")


def parse_budget(value: object) -> float:
    """Seconds, from a number or from text such as 30s, 2m or 500ms."""
    match = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(ms|s|sec|m|min|h)?", str(value).lower())
    if not match or float(match[1]) == 0:
        raise AmpError(f"--budget {value} is not a time. Write it like 30s or 2m.")
    return float(match[1]) * {"ms": 0.001, "m": 60, "min": 60, "h": 3600}.get(match[2], 1)


def parse_memory(value: object) -> int:
    """Bytes, from a number or from text such as 12GB or 512MiB. As on a GPU's label, 1 GB is 1024 MB."""
    match = re.fullmatch(r"([0-9]{0,15}\.?[0-9]{1,15}) ?(?:([kmgt])i?)?b?", str(value).lower())
    size = float(match[1]) * 1024 ** " kmgt".index(match[2] or " ") if match else 0
    if size < 1024:
        raise AmpError(f"--memory {value} is not an amount of memory. Write it like 12GB or 500MB.")
    return int(size)


def check_metric(value: object) -> str:
    try:
        compile(str(value).strip(), "<metric>", "eval")
    except (SyntaxError, ValueError):
        raise AmpError(f"--metric {value} is not a Python expression. Put it in quotes.") from None
    return str(value).strip()


# Options that belong to a verb, not to the run: their check and the verbs that take them.
_VERB_OPTIONS: dict[str, tuple[Callable[[object], Any], tuple[str, ...]]] = {
    "steps": (positive_count("--steps"), ("compare", "tune")),
    "budget": (parse_budget, ("compare", "tune")),
    "metric": (check_metric, ("compare", "tune")),
    "memory": (parse_memory, ("tune",)),
    "output": (str, ("export",)),
    "force": (bool, ("export", "compare", "tune")),
}


@dataclass(frozen=True)
class Command:
    """One parsed line. `options` holds only what was typed, so that it can overlay the kernel's default."""

    verb: str | None = None
    precisions: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    steps: int | None = None
    budget: float | None = None
    metric: str | None = None
    output: str | None = None
    force: bool = False
    memory: int | None = None  # bytes
    every_cell: bool | None = None  # True for `%amp on`, and False for `%amp off`

    def request(self, default: Request) -> Request:
        precision = self.precisions[0] if self.precisions else default.precision
        return default.updated(precision=precision, **self.options)


def parse(line: str, *, cell: bool = True) -> Command:
    """Parse a magic's line, after variable expansion. `cell` tells `%%amp` from `%amp`."""
    return parse_words(split_words(line), cell=cell)


def parse_words(words: Sequence[str], *, cell: bool = True) -> Command:
    """`parse` for a line that is split already."""
    every_cell, rest = _take_on_or_off(list(words), cell)
    verb, precisions, given = _sorted_words(rest, cell)
    _check_verb(verb, cell, has_settings=bool(precisions or given or every_cell))
    if len(precisions) > 1 and verb not in ("compare", "tune"):
        raise AmpError(f"Give one precision, or time several with %%amp compare {' '.join(precisions)}.")
    for_verb = {}
    for option, (check, verbs) in _VERB_OPTIONS.items():
        if option in given:
            if verb not in verbs:
                raise AmpError(f"{flag_for(option)} belongs to %%amp {' and '.join(verbs)}. Add {verbs[0]}.")
            for_verb[option] = check(given.pop(option))
    options = {option: CHECKS[option](value) for option, value in given.items()}
    return Command(verb, tuple(precisions), options, every_cell=every_cell, **for_verb)


def _take_on_or_off(words: list[str], cell: bool) -> tuple[bool | None, list[str]]:
    """`off` stays among the words, because it is also a spelling of fp32."""
    first = words[0].lower() if words else ""
    if first == "on" and cell:
        raise AmpError("on takes no cell. Write %amp on, with one %.")
    if first == "on":
        return True, words[1:]
    return (False if first == "off" and not cell else None), words


def _sorted_words(words: list[str], cell: bool) -> tuple[str | None, list[str], dict[str, Any]]:
    """The verb, the precisions, and the options with their values as typed."""
    verb = None
    precisions: list[str] = []
    given: dict[str, Any] = {}
    while words:
        word = words.pop(0)
        if words and words[0].startswith("=") and "=" not in word:
            word += words.pop(0)
        if word.startswith("-") or "=" in word:
            option, value = _take_option(word, words)
            if option == "precision":
                precisions.append(canonical_precision(value))
            elif option in REPEATABLE:
                given.setdefault(option, []).append(value)
                # The usual error would quote a stray word, which here may be the rest of a secret.
                is_bare = option == "env" and words and not re.match("--|-o$|.*=", words[0])
                if is_bare and not is_valid_alone(words[0], cell):
                    raise AmpError("--env takes one NAME=VALUE. Put a value that has spaces in quotes.")
            else:
                given[option] = value
        elif verb is None and word.lower() in CELL_VERBS + LINE_VERBS:
            verb = word.lower()
        else:
            precisions += [_precision(part, cell) for part in word.split(",") if part]
    return verb, list(dict.fromkeys(precisions)), given


def is_valid_alone(word: str, cell: bool = True) -> bool:
    try:
        parse_words([word], cell=cell)
    except AmpError:
        return False
    return True


def without_comment(line: str) -> str:
    before_comment = _BEFORE_COMMENT.match(line.translate(_TYPOGRAPHY))
    assert before_comment
    return before_comment[0]


def split_words(line: str) -> list[str]:
    lexer = shlex.shlex(re.sub(r"(?<!\S)[\u2013\u2014](?=\w)", "--", without_comment(line)), posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.escape = ""  # keeps the backslashes of a Windows path
    try:
        return list(lexer)
    except ValueError:
        raise AmpError("A quote is not closed. Close it.") from None


def _take_option(word: str, rest: list[str]) -> tuple[str, object]:
    name, equals, value = word.partition("=")
    option = "output" if name == "-o" else name.lstrip("-").lower().replace("-", "_")
    if option.startswith("no_") and option[3:] in SWITCHES and not equals:
        return option[3:], False
    if option not in CHECKS and option not in _VERB_OPTIONS:
        raise AmpError(f"Unknown option {name or word}.{_nearest_option(option)} %%amp? lists the options.")
    if option == "force" or (option in SWITCHES and not equals):
        return option, True
    if not value:
        if not rest or rest[0].startswith("--"):
            raise AmpError(f"{flag_for(option)} needs a value. %%amp? lists the options.")
        value = rest.pop(0)
    return option, value


def takes_a_value(word: str) -> bool:
    """Whether the word after this option is its value."""
    option = word.lstrip("-").lower().replace("-", "_")
    return (option in CHECKS or option in _VERB_OPTIONS) and option not in (*SWITCHES, "force")


def _nearest_option(option: str) -> str:
    if option.replace("_", "-") in PRECISIONS:
        return f" Did you mean {option.replace('_', '-')}, with no dashes?"
    return did_you_mean(flag_for(option), map(flag_for, [*CHECKS, *_VERB_OPTIONS, "no_check", "no_heal"]))


def _precision(word: str, cell: bool) -> str:
    try:
        return canonical_precision(word)
    except AmpError:
        lower = word.lower()
        if lower == "on":
            hint = " It comes first, as in %amp on bf16."
        elif lower in (*DEVICES, "gpu"):
            hint = f" Did you mean --device {lower}?"
        elif lower.replace("-", "_") in CHECKS:
            hint = f" Did you mean {flag_for(lower)}?"
        else:
            hint = did_you_mean(lower, CELL_VERBS if cell else LINE_VERBS)
        if not hint:
            raise
        raise AmpError(f"{word!r} is not a precision.{hint}") from None


def _check_verb(verb: str | None, cell: bool, has_settings: bool) -> None:
    if verb in LINE_VERBS and cell:
        raise AmpError(f"{verb} takes no cell. Write %amp {verb}, with one %.")
    if verb in CELL_VERBS and not cell:
        raise AmpError(f"{verb} needs a cell. Write %%amp {verb} on the first line of the training cell.")
    if verb in LINE_VERBS and has_settings:
        raise AmpError(f"%amp {verb} takes no arguments. Write it alone.")
