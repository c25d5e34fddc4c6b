"""Step marks, compile counts and the HLO of a run on XLA."""

from amp_nb.core.context import Context, Part


def parts(run: Context) -> list[Part]:
    # Not at the top: these import torch_xla, which the backend has checked and started by now.
    from amp_nb.xla.clock import Clock
    from amp_nb.xla.compiles import Compiles
    from amp_nb.xla.counters import Counters
    from amp_nb.xla.fallbacks import Fallbacks
    from amp_nb.xla.graphs import Graphs
    from amp_nb.xla.placement import Placement
    from amp_nb.xla.precision import Precision
    from amp_nb.xla.shared_buffers import SharedBuffers
    from amp_nb.xla.step_marks import StepMarks

    marks = StepMarks(run)
    counters = Counters(run)
    return [
        Placement(run),
        SharedBuffers(run),
        marks,
        Clock(run, marks),
        Graphs(run, marks),
        counters,
        Compiles(run, marks, counters),
        Fallbacks(run),
        Precision(run),
    ]
