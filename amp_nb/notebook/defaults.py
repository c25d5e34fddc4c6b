"""Changes the kernel's default, and whether it applies to every cell. The magic and the panel share this."""

from dataclasses import fields

from amp_nb import backends
from amp_nb.compat.features import Feature, require
from amp_nb.session.history import STATE
from amp_nb.spec.errors import AmpError
from amp_nb.spec.options import Command
from amp_nb.spec.plan import Plan, make_plan
from amp_nb.spec.request import Request


def set_default(request: Request, every_cell: bool) -> Plan:
    """Gives what the new default will run as. Raises AmpError if it cannot run here."""
    plan = make_plan(request, backends.detect(request.device))
    if every_cell:
        require(Feature.CORE)
        require(Feature.STANDBY)
    if every_cell and request.nproc > 1 and plan.device != "xla":
        raise AmpError(
            "%amp on runs cells in this process, so --nproc cannot be its default. "
            "Leave it out or set it to 1, and write %%amp --nproc N on the cell that needs it."
        )
    STATE.set_default(request, every_cell)
    return plan


def change_default(command: Command) -> str:
    """Carry out `%amp [on] [PRECISION] [options]` or `%amp off`, and say what is now in effect."""
    before, was_on = STATE.default, STATE.every_cell
    on = was_on if command.every_cell is None else command.every_cell
    # `%amp off` leaves fp32, which a bare `%amp on` after it must not mean.
    if command.every_cell is not None:
        before = STATE.before_off or before
    # A precision starts afresh, so that the line says all that is in effect. Options alone add to it.
    request = command.request(Request() if command.precisions else before)
    plan = set_default(request, on)
    if command.every_cell is False:
        STATE.before_off = before
    here = f", which is {plan.precision} here" if plan.precision != request.precision else ""
    if on:
        message = (
            f"Every cell that runs a model now runs as %%amp {request.arguments()}{here}. %amp off ends that."
        )
    else:
        ended = "Cells without %%amp run as written again. " if was_on else ""
        message = f"{ended}%%amp now defaults to {request.arguments()}{here}."
    dropped = _dropped_options(before, command) if command.precisions else ""
    return f"{message} It no longer has {dropped}." if dropped else message


def _dropped_options(before: Request, command: Command) -> str:
    names = [each.name for each in fields(Request)[1:] if each.name not in command.options]
    return Request(**{name: getattr(before, name) for name in names}).arguments().partition(" ")[2]
