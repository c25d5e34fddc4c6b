"""The `%%amp` line of a trial."""

from dataclasses import replace

from amp_nb.session.history import STATE
from amp_nb.spec.request import SWITCHES, Request, flag_for


def line_for(request: Request) -> str:
    """Words that give this request in this kernel, whose default may have on what the request has off."""
    plain, default = Request(), replace(STATE.default, quiet=False)
    words = [request.arguments()]
    for switch in SWITCHES:
        if getattr(request, switch) == getattr(plain, switch) != getattr(default, switch):
            words.append(flag_for(switch) if getattr(request, switch) else flag_for(f"no_{switch}"))
    if request.workers is None and default.workers:
        words.append("--workers 0")
    return " ".join(words)
