"""What the panel says, apart from its controls."""

from amp_nb.session.history import STATE
from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import choose_auto, make_plan
from amp_nb.spec.report import Comparison
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime
from amp_nb.views import History
from amp_nb.views.blocks import (
    MUTED,
    View,
    arguments,
    callout,
    join,
    muted,
    paragraph,
    section,
    strong,
    tagged,
)
from amp_nb.views.compared import comparison_body
from amp_nb.views.summary_card import dashboard

TOGGLES = ("auto", "fp32", "bf16", "fp16")
TOGGLE_BOX = "width:80px;margin:0 4px 0 0"
HISTORY_ROWS = 6


def _caption(precision: str, runtime: Runtime) -> str:
    if precision == "auto":
        return f"means {choose_auto(runtime)[0]}"
    return runtime.support(precision)


def captions(runtime: Runtime) -> View:
    """A word to stand under each toggle."""
    style = f"display:inline-block;{TOGGLE_BOX};text-align:center;font-size:11px;{MUTED}"
    return tagged("div", join(*(tagged("span", _caption(name, runtime), style) for name in TOGGLES), by=""))


def choices(runtime: Runtime) -> View:
    """The toggles in words, for a front end without widgets."""
    listed = ", ".join(f"{name} ({_caption(name, runtime)})" for name in TOGGLES)
    return paragraph(f"Precisions: {listed}. Choose one with", arguments("%amp PRECISION"))


def next_run(request: Request, runtime: Runtime) -> View:
    """What a bare %%amp will do."""
    line = paragraph(muted("A bare %%amp runs as"), strong(arguments(f"%%amp {request.arguments()}")))
    try:
        plan = make_plan(request, runtime)
    except AmpError as error:
        return join(line, problem(error), by="\n")
    because = f"That is {plan.precision} here: {plan.reason}." if plan.reason else ""
    said_below = STATE.shown.findings if STATE.shown else ()
    remarks = join(*([each.message for each in plan.findings if each not in said_below] or [because]))
    return join(line, paragraph(muted(remarks)), by="\n")


def problem(error: Exception) -> View:
    return callout("Error", str(error), "red")


def latest_run() -> View:
    shown, last = STATE.shown, STATE.last
    if shown is None:
        return View()
    if isinstance(last, Comparison) and any(run is shown for run in last.runs):
        return section("", comparison_body(last))
    return section("", dashboard(shown))


def history() -> View:
    runs = History(STATE.history)
    cut = (
        f"latest {HISTORY_ROWS} of {len(runs)}; amp_nb.history() has all" if len(runs) > HISTORY_ROWS else ""
    )
    return section("History", runs.table(latest=HISTORY_ROWS), aside=cut)
