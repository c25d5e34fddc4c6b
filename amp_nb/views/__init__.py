"""Reports as text and HTML. Nothing here needs torch or IPython."""

from amp_nb.views.blocks import View
from amp_nb.views.compared import comparison
from amp_nb.views.history import History
from amp_nb.views.machine import info
from amp_nb.views.modules import dtypes
from amp_nb.views.operations import ops
from amp_nb.views.summary_card import brief, line, summary

__all__ = ["History", "View", "brief", "comparison", "dtypes", "info", "line", "ops", "summary"]
