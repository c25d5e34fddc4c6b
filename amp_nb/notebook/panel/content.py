"""What the panel says, apart from its controls."""

from amp_nb.session.history import STATE
from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import choose_auto, make_plan
from amp_nb.spec.report import Comparison
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime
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

TOGGLES = {
    "auto": "The precision that suits this device",
    "fp32": "No mixed precision",
    "bf16": "16 bits with the range of fp32",
    "fp16": "16 bits with loss scaling",
}
# The toggles and their captions share these columns, so they stay together on a narrow page.
COLUMNS = "display:grid;grid-template-columns:repeat(4,minmax(0,84px));gap:0 4px"
HISTORY_ROWS = 6
_WAY_BACK = join(arguments("%load_ext amp_nb"), "and then", arguments("%amp"))


def _caption(precision: str, runtime: Runtime) -> str:
    if precision == "auto":
        return f"means {choose_auto(runtime)[0]}"
    return runtime.support(precision)


def captions(runtime: Runtime) -> View:
    """A word to stand under each toggle."""
    style = f"text-align:center;font-size:11px;{MUTED}"
    return tagged("div", join(*(tagged("span", _caption(name, runtime), style) for name in TOGGLES)), COLUMNS)


def choices(runtime: Runtime) -> View:
    """The toggles in words, for a front end without widgets."""
    listed = ", ".join(f"{name} ({_caption(name, runtime)})" for name in TOGGLES)
    return paragraph(f"Precisions: {listed}. Choose one with", arguments("%amp PRECISION"))


def next_run(request: Request, runtime: Runtime) -> View:
    """What a bare %%amp will do."""
    subject = "Every cell that runs a model" if STATE.every_cell else "A bare %%amp"
    line = paragraph(muted(f"{subject} runs as"), strong(arguments(f"%%amp {request.arguments()}")))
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


def waiting() -> View:
    """The page shows this by itself, and cannot tell a busy kernel from one that is gone."""
    words = "Your last click applies when the kernel is free. If it was shut down, run"
    return callout("No answer yet", join(words, _WAY_BACK, "again."), "amber")


def way_back(cause: str) -> View:
    """Stands where the controls would be, when the page cannot show them."""
    return callout("No controls", join(f"{cause} To get them back, run", _WAY_BACK, "in a cell."))


def is_running() -> bool:
    return STATE.shown is not None and STATE.shown.status == "running"


def latest_run() -> View:
    shown, last = STATE.shown, STATE.last
    if shown is None:
        return View()
    if isinstance(last, Comparison) and any(run is shown for run in last.runs):
        return section("", comparison_body(last))
    return section("", dashboard(shown))


def history() -> View:
    runs = STATE.runs()
    cut = f"latest {HISTORY_ROWS}; %amp history shows all {len(runs)} that are kept"
    return section("History", runs.table(latest=HISTORY_ROWS), aside=cut if len(runs) > HISTORY_ROWS else "")
