"""Step marks, compile counts and the HLO of a run on XLA."""

from amp_nb.engine.context import Context, Part


def parts(run: Context) -> list[Part]:
    # Not at the top: these import torch_xla, which the backend has checked and started by now.
    from amp_nb.probes.xla.clock import Clock
    from amp_nb.probes.xla.compiles import Compiles
    from amp_nb.probes.xla.fallbacks import Fallbacks
    from amp_nb.probes.xla.graphs import Graphs
    from amp_nb.probes.xla.marks import Marks
    from amp_nb.probes.xla.placement import Placement
    from amp_nb.probes.xla.precision import Precision
    from amp_nb.probes.xla.twins import Twins

    marks = Marks(run)
    graphs = Graphs(run, marks)
    return [
        Placement(run),
        Twins(run),
        marks,
        Clock(run, marks),
        graphs,
        Compiles(run, marks, graphs),
        Fallbacks(run),
        Precision(run),
    ]
