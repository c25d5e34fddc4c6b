"""Says when so many steps are skipped that the model cannot learn. It only counts them."""

from collections.abc import Sequence

from amp_nb.core.context import Context
from amp_nb.spec.advice import wider_range

CODE = "many-skipped-steps"
# A GradScaler needs up to 16 skips to come down from its usual first scale to 1.
WINDOW, MANY = 50, 17
FEW = 5  # too many if they are the whole run


def can_skip(run: Context) -> bool:
    """Whether anything skips an overflowed step. A GradScaler has shown itself by the first update."""
    return run.plan.dtype == "float16" or run.uses_own_scaler


def are_many(skipped_at: Sequence[int]) -> bool:
    return len(skipped_at) >= MANY and skipped_at[-1] - skipped_at[-MANY] < WINDOW


def warn_of_skips(run: Context, skipped: int, steps: int) -> None:
    wider = wider_range(run.plan.runtime)
    if isinstance(run.plan.loss_scale, float):
        cure = f"Use --loss-scale dynamic instead of a fixed scale, or use {wider}."
    else:
        cure = "Run %amp why to see the cause and its cure."
    run.findings.warn(
        CODE,
        f"{skipped:,} of {steps:,} steps were skipped because their gradients were not finite, so "
        f"the model learns little or nothing. {cure}",
    )
