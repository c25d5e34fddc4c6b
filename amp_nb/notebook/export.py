"""`%%amp export`: shows the rewritten cell as a diff, and offers it or writes it."""

import difflib
import shlex
from collections.abc import Container
from html import escape
from pathlib import Path
from typing import Any

from IPython.display import display

from amp_nb.export import export
from amp_nb.session.history import STATE
from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import Plan
from amp_nb.spec.request import CHECKS

# Translucent, so that they suit light and dark themes; the signs say the same without colour.
_BACKGROUNDS = {"+": "rgba(46,160,67,.18)", "-": "rgba(248,81,73,.18)"}


def export_cell(
    shell: Any, body: str, plan: Plan, output: str | None, force: bool, typed: Container[str] = ()
) -> None:
    """Rewrite `body` without running it. Raises AmpError for what cannot be rewritten."""
    from_default = [option for option in CHECKS if option not in typed]
    result = export(
        body,
        plan,
        shell.user_ns,
        to_file=output is not None,
        first_line=2,
        from_default=from_default,
        history=list(STATE.settled().history),
    )
    if output is None:
        shell.set_next_input(result.code, replace=False)
        where = "offered as the next cell"
    else:
        _write(output, result.code, force)
        where = f"written to {output}"
    title = f"Plain PyTorch for {plan.precision} on {plan.device}, {where}. Nothing was run."
    notes = list(result.notes)
    if plan.request.nproc > 1:
        command = f"torchrun --standalone --nproc-per-node {plan.request.nproc}"
        notes.append(
            f"Start it with: {command} {shlex.quote(output)}"
            if output
            else f"It is a script: add -o train.py, then start it with: {command} train.py"
        )
    diff = _diff(body, result.code)
    text = "\n".join([title, *diff, *notes])
    display({"text/plain": text, "text/html": _html(title, diff, notes)}, raw=True)


def _write(output: str, code: str, force: bool) -> None:
    try:
        path = Path(output).expanduser()
        if path.is_dir():
            raise AmpError(f"{output} is a folder. Give -o a file name, like train.py.")
        if path.suffix == ".ipynb":
            raise AmpError(f"The export is Python code, not a notebook. Write -o {path.stem}.py.")
        with path.open("w" if force else "x", encoding="utf-8") as file:
            file.write(code)
    except FileExistsError:
        raise AmpError(f"{output} exists already. Add --force to replace it, or give another name.") from None
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise AmpError(f"Cannot write {output}: {reason}. Give -o another path.") from None


def _diff(before: str, after: str) -> list[str]:
    lines = list(difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm=""))[2:]
    return lines or ["The cell needs no change."]


def _html(title: str, diff: list[str], notes: list[str]) -> str:
    rows = "\n".join(
        f'<span style="background:{_BACKGROUNDS[line[0]]}">{escape(line)}</span>'
        if line[:1] in _BACKGROUNDS
        else escape(line)
        for line in diff
    )
    remarks = "".join(f"<p>{escape(note)}</p>" for note in notes)
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(title)}</b></p>'
        f'<pre style="overflow-x:auto;white-space:pre">{rows}</pre>{remarks}</div>'
    )
