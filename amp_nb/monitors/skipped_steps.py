"""Says when so many steps are skipped that the model cannot learn. It only counts them."""

from collections.abc import Mapping
from typing import Any

from amp_nb.core.context import Context
from amp_nb.spec.advice import wider_range

CODE = "many-skipped-steps"
# A GradScaler needs up to 16 skips to come down from its usual first scale to 1.
WINDOW, MANY = 50, 17
FEW = 5  # too many if they are the whole run


def warn_of_skips(run: Context, fields: Mapping[str, Any]) -> None:
    """The figures are the report's own. Skips that came before the last cure are no reason to warn."""
    run.findings.withdraw(CODE)
    steps, skipped, is_over = fields["steps"], fields["skipped_steps"], fields["status"] != "running"
    cured_from = max((cure.step for cure in run.cures), default=0)
    recent = [step for step in fields["skipped_at"] if step >= cured_from]
    is_crowded = any(last - first < WINDOW for first, last in zip(recent, recent[MANY - 1 :], strict=False))
    if not (is_crowded or (is_over and FEW <= steps == skipped)):
        return
    cure = "Run %amp why to see the cause and its cure."
    if isinstance(run.plan.loss_scale, float):
        cure = f"Use --loss-scale dynamic instead of a fixed scale, or use {wider_range(run.plan.runtime)}."
    run.findings.warn(
        CODE,
        f"{skipped:,} of {steps:,} steps were skipped because their gradients were not finite, so "
        f"the model learns little or nothing. {cure}",
    )
