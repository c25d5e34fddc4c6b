"""Spells a choice of fp32 modules as options for the %%amp line."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from amp_nb.compat.modules import is_leaf
from amp_nb.core.naming import Names, keep_options
from amp_nb.precision.rule.frames import Choices, Fp32


@dataclass(frozen=True)
class Fp32Options:
    """The names to give --keep-fp32 and --fp32-ops."""

    whole: tuple[str, ...] = ()
    own_ops: tuple[str, ...] = ()

    @classmethod
    def joined(cls, options: Iterable["Fp32Options"]) -> "Fp32Options":
        several = list(options)
        return cls(
            tuple(dict.fromkeys(name for each in several for name in each.whole)),
            tuple(dict.fromkeys(name for each in several for name in each.own_ops)),
        )

    def __len__(self) -> int:
        return len(self.whole) + len(self.own_ops)

    def __str__(self) -> str:
        own_ops = keep_options(self.own_ops).replace("--keep-fp32 ", "--fp32-ops ")
        return f"{keep_options(self.whole)} {own_ops}".strip()


def is_whole(module: nn.Module, level: Fp32) -> bool:
    """Whether --keep-fp32 asks for this. No option scales a product, so that is pinned as plain fp32."""
    return level is Fp32.WHOLE or (level is Fp32.VALUES and is_leaf(module))


def fp32_options(names: Names, choices: Choices) -> Fp32Options:
    def named(whole: bool) -> tuple[str, ...]:
        return tuple(names.patterns([x for x, level in choices.items() if is_whole(x, level) is whole]))

    return Fp32Options(named(whole=True), named(whole=False))
