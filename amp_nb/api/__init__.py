"""The Python interface. It needs no IPython."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from amp_nb import backends, views
from amp_nb.api.run import Run
from amp_nb.precision.cures import SavedCures, load_cures, with_cures
from amp_nb.session.history import STATE
from amp_nb.session.runner import Resumption
from amp_nb.session.session import ACTIVE, started_backend
from amp_nb.spec.loss_scale import from_state, no_scale_state
from amp_nb.spec.report import Comparison, Report
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime


def detect(device: str | None = None) -> Runtime:
    """The host, the best device (or `device`), its native dtypes and the installed versions."""
    return backends.detect(Request().updated(device=device).device)


def device() -> torch.device:
    """The device to train on: a TPU, else a GPU, else the CPU. `--device` overrides it."""
    if ACTIVE:
        return ACTIVE[-1].run.backend.torch_device()
    return started_backend(backends.detect(STATE.default.device), STATE.default).torch_device()


def last_report() -> Report | Comparison | None:
    """The report of the last run, compare or tune; None before the first."""
    return STATE.settled().last


def history() -> views.History:
    """The latest runs, side by side. It has `to_json()` and `to_dataframe()`."""
    return STATE.settled().runs()


def state_dict() -> dict[str, Any]:
    """The loss scale and the cures of the running or last cell, as plain data for `torch.save`."""
    if not ACTIVE:
        STATE.settled()
    scale = ACTIVE[-1].scaler.current() if ACTIVE else Resumption.loaded or Resumption.last
    return with_cures(
        scale.state_dict() if scale else no_scale_state(), [*SavedCures.last, *SavedCures.loaded]
    )


def load_state_dict(state: Mapping[str, Any]) -> None:
    """Resume the running cell, or else the next fp16 one, from `state_dict()` or a GradScaler's state."""
    scale = from_state(state)
    load_cures(state, ACTIVE[-1].run if ACTIVE else None)
    if not ACTIVE:
        Resumption.loaded = scale
    elif scale:
        ACTIVE[-1].scaler.load(scale)


def amp(precision: Any = None, *, scaler: torch.amp.GradScaler | None = None, **options: Any) -> Any:
    """Run plain fp32 training code in mixed precision, as a `with` block or a decorator.

    `precision` and `options` are those of `%%amp`, spelled like `keep_fp32=["head"]` or `loss_scale=1024`.
    With no precision, the kernel's default applies. `scaler` is a GradScaler of your own: amp_nb starts
    from its scale and settings, and keeps it up to date.
    """
    if callable(precision):
        return amp(scaler=scaler, **options)(precision)
    default = replace(STATE.default, nproc=1, strategy="ddp")
    if precision is not None:
        options["precision"] = precision
    return Run(default.updated(**options), scaler)
