"""Step marks, compile counts and the HLO of a run on XLA."""

from amp_nb.engine.context import Context, Part


def parts(run: Context) -> list[Part]:
    return []
