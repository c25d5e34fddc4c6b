"""What the user asked for, in canonical form."""

import math
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from amp_nb.spec.environment import HIDDEN, Variables, shown
from amp_nb.spec.errors import AmpError, did_you_mean

SPELLINGS = {
    "auto": (),
    "fp32": ("32", "32-true", "float32", "no", "off", "o0"),
    "bf16": ("bf16-mixed", "bfloat16"),
    "fp16": ("float16", "half", "o1"),
    "16": ("16-mixed", "amp"),
    "bf16-true": (),
    "fp16-true": ("16-true", "o3"),
    "fp16-master": ("o2",),
    "fp8": ("float8",),
    "fp64": ("64", "64-true", "float64", "double"),
}
PRECISIONS = {spelling: name for name, others in SPELLINGS.items() for spelling in (name, *others)}
DEVICES = ("cpu", "cuda", "mps", "xla", "tpu", "xpu", "hpu", "ipu")
SCALE_EXPONENTS = range(-14, 33)

Pattern = str | type


def canonical_precision(value: object) -> str:
    """The canonical name for any accepted spelling, a number or a torch dtype."""
    typed = str(value).strip().strip("'\"")
    word = typed.lower().removeprefix("torch.").replace("_", "-")
    if word in PRECISIONS:
        return PRECISIONS[word]
    if typed.startswith(("{", "$")):
        raise AmpError(f"{typed} names no variable of this kernel. Define it first, or write the precision.")
    hint = " Did you mean --tf32?" if word == "tf32" else did_you_mean(word, PRECISIONS)
    raise AmpError(f"Unknown precision {typed!r}.{hint} Choose from {', '.join(SPELLINGS)}.")


def _one_of(option: str, *choices: str) -> Callable[[object], str]:
    def check(value: object) -> str:
        word = str(value).lower()
        if word not in choices:
            hint = did_you_mean(word, choices)
            raise AmpError(f"Unknown {option} {str(value)!r}.{hint} Choose from {', '.join(choices)}.")
        return word

    return check


def _device(value: object) -> str | None:
    if value is None or str(value).lower() == "auto":
        return None
    kind, colon, index = str(value).lower().partition(":")
    kind = _one_of("--device", *DEVICES)("cuda" if kind == "gpu" else kind)
    if colon and not re.fullmatch("[0-9]{1,4}", index):
        raise AmpError(f"--device {value} has no number after the colon. Write {kind} or {kind}:0.")
    return f"{kind}:{int(index)}" if colon else kind


def _loss_scale(value: object) -> str | float:
    word = str(value).lower()
    if word in ("dynamic", "off"):
        return word
    power = re.fullmatch(r"2(?:\*\*|\^)(-?[0-9]{1,3})", word)
    try:
        scale = 2.0 ** int(power[1]) if power else float(word)
    except ValueError:
        scale = math.nan
    if not 0 < scale < math.inf:
        hint = did_you_mean(word, ("dynamic", "off"))
        raise AmpError(f"Unknown --loss-scale {word!r}.{hint} Use dynamic, off or a power of two like 1024.")
    nearest = 2.0 ** min(max(round(math.log2(scale)), SCALE_EXPONENTS[0]), SCALE_EXPONENTS[-1])
    if scale != nearest:
        raise AmpError(
            f"--loss-scale {word} is not a power of two from 2**-14 to 2**32, so scaling would change "
            f"gradients. Did you mean {format_scale(nearest)}?"
        )
    return scale


def format_scale(scale: float) -> str:
    return f"{scale:.0f}" if scale >= 1 else f"2**{round(math.log2(scale))}"


def _patterns(value: object) -> tuple[Pattern, ...]:
    if value is None:
        return ()
    given: list[Any] = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    for pattern in given:
        if not isinstance(pattern, str | type) or pattern == "":
            raise AmpError(
                f"--keep-fp32 and --fp32-ops take a module's name, a glob or a class, not {pattern!r:.40}. "
                "Write it like head, blocks.*.norm or LayerNorm."
            )
    return tuple(dict.fromkeys(given))


def _env(value: object) -> Variables:
    """From NAME=VALUE, a mapping, or a list of such texts or of pairs. None means no flags."""
    entries: Iterable[object] = () if value is None else [value]
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        entries = value.items() if isinstance(value, Mapping) else value
    flags = {}
    for entry in entries:
        text = "=".join(map(str, entry)) if isinstance(entry, tuple | list) else str(entry)
        name, equals, setting = text.partition("=")
        if not equals or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or "\0" in setting:
            raise AmpError("--env takes NAME=VALUE, with no spaces. Write it like --env OMP_NUM_THREADS=1.")
        flags[name] = setting
    return tuple(flags.items())


def positive_count(option: str) -> Callable[[object], int]:
    def check(value: object) -> int:
        if not re.fullmatch("[0-9]{1,12}", str(value)) or int(str(value)) < 1:
            raise AmpError(f"{option} {value} is not a count. Give a whole number of 1 or more.")
        return int(str(value))

    return check


def _workers(value: object) -> int | None:
    """0 leaves the loaders as they are, which is how a cell overrides the kernel's default."""
    return None if value is None or str(value) == "0" else positive_count("--workers")(value)


def _switch(option: str) -> Callable[[object], bool]:
    def check(value: object) -> bool:
        word = str(value).lower()
        if word not in ("true", "1", "on", "yes", "false", "0", "off", "no"):
            raise AmpError(f"{flag_for(option)} is on or off, not {value!r}. Write it with no value.")
        return word in ("true", "1", "on", "yes")

    return check


def flag_for(option: str) -> str:
    return "--" + option.replace("_", "-")


@dataclass(frozen=True)
class Request:
    """A precision and its options. Build one with `Request().updated(...)`, which checks the values."""

    precision: str = "auto"
    device: str | None = None
    scope: str = "auto"
    outputs: str = "fp32"
    loss_scale: str | float = "dynamic"
    keep_fp32: tuple[Pattern, ...] = ()
    env: Variables = field(default=(), repr=False)
    tf32: bool = False
    channels_last: bool = False
    fused: bool = False
    cudnn_benchmark: bool = False
    compile: bool = False
    emulate: bool = False
    nproc: int = 1
    strategy: str = "ddp"
    quiet: bool = False
    check: bool = True
    heal: bool = True
    workers: int | None = None
    recompute: bool = False
    fp32_ops: tuple[Pattern, ...] = ()

    def updated(self, **options: object) -> "Request":
        """A copy with these options, each in any accepted spelling."""
        for option in options:
            if option not in CHECKS:
                hint = did_you_mean(option, CHECKS)
                raise AmpError(f"Unknown option {option!r}.{hint} Choose from {', '.join(CHECKS)}.")
        checked = {option: CHECKS[option](value) for option, value in options.items()}
        if "env" in checked:
            checked["env"] = tuple((name, self._real_value(name, value)) for name, value in checked["env"])
        return replace(self, **checked)

    def _real_value(self, name: str, value: str) -> str:
        """A line that was copied from a summary or the panel has HIDDEN in place of a secret."""
        if value == HIDDEN and name not in dict(self.env):
            raise AmpError(f"--env {name}={HIDDEN} stands for a value that is never shown. Write that value.")
        return dict(self.env)[name] if value == HIDDEN else value

    def words(self, option: str) -> list[str]:
        """The option's values as a line has them, without any secret of `--env`; none, if it has its default."""
        value = shown(self.env) if option == "env" else getattr(self, option)
        if value == getattr(Request, option):
            return []
        return [_as_word(each) for each in (value if isinstance(value, tuple) else [value])]

    def arguments(self) -> str:
        """The words after `%%amp` that ask for this."""
        words = [self.precision]
        for option in (each.name for each in fields(self)[1:]):
            for word in self.words(option):
                if option in SWITCHES:
                    words.append(flag_for(option if getattr(self, option) else f"no_{option}"))
                else:
                    words += [flag_for(option), word]
        return " ".join(words)


def _as_word(value: object) -> str:
    if isinstance(value, float):
        return format_scale(value)
    if isinstance(value, tuple):
        value = "=".join(value)
    text = value.__name__ if isinstance(value, type) else str(value)
    return text if re.fullmatch(r"[\w.*:=/,@+-]+", text) else shlex.quote(text)


SWITCHES = tuple(option.name for option in fields(Request) if isinstance(option.default, bool))
REPEATABLE = ("keep_fp32", "fp32_ops", "env")
CHECKS: dict[str, Callable[[object], Any]] = {
    "precision": canonical_precision,
    "device": _device,
    "scope": _one_of("--scope", "auto", "cell", "model"),
    "outputs": _one_of("--outputs", "fp32", "raw"),
    "loss_scale": _loss_scale,
    "keep_fp32": _patterns,
    "fp32_ops": _patterns,
    "env": _env,
    "nproc": positive_count("--nproc"),
    "workers": _workers,
    "strategy": _one_of("--strategy", "ddp", "fsdp", "deepspeed"),
    **{switch: _switch(switch) for switch in SWITCHES},
}
