"""The look of the panel's controls. Widget styles cannot reach a pressed toggle or round a corner."""

from amp_nb.notebook.panel.content import COLUMNS
from amp_nb.views.blocks import FRAME, MUTED, RULE, TINTS, TYPE

_BUTTON = ".jupyter-button.jupyter-button"
# Pressed on the page, and not yet confirmed by the kernel.
_WAITING = ".amp-choice > :not(.amp-chosen) .mod-active"
# JupyterLab tells widgets of a restart, but shows a shutdown only in the notebook's toolbar.
_SHUT_DOWN = ".jp-NotebookPanel:has(.jp-Notebook-ExecutionIndicator[data-status=unknown])"
_NO_KERNEL = f".amp-panel:is(.jupyter-widgets-disconnected, {_SHUT_DOWN} *)"

_FRAME = f"""
.amp-panel.amp-panel {{{FRAME}; padding-bottom:12px; color:var(--jp-widgets-color, inherit)}}
html[theme=dark] .amp-panel {{
  --jp-widgets-color:var(--colab-primary-text-color, #e8eaed); color-scheme:dark;
  --jp-widgets-label-color:var(--jp-widgets-color)}}
.amp-panel .amp-no-kernel, {_NO_KERNEL} > :not(.amp-history, .amp-no-kernel) {{display:none !important}}
{_NO_KERNEL} .amp-no-kernel.amp-no-kernel {{display:flex !important}}
.amp-panel.amp-panel .jupyter-widgets {{margin:0; overflow:visible}}
.amp-panel.amp-panel > * {{flex:none}}
.amp-panel::before, .amp-panel .jupyter-widgets-disconnected::before {{display:none !important}}
.amp-panel .widget-html-content {{min-width:0; line-height:normal}}
.amp-panel .amp-row {{flex-wrap:wrap; align-items:center; gap:4px 8px}}
.amp-panel .amp-row > * {{width:auto; max-width:100%}}
.amp-panel.amp-panel > .amp-row.amp-row {{margin-top:4px}}
"""
_BUTTONS = f"""
.amp-panel {_BUTTON} {{
  {TYPE}; background:none; color:inherit; border:{RULE}; border-radius:6px;
  box-shadow:none; outline:none; height:28px; line-height:26px; width:auto; margin:0; padding:0 10px}}
.amp-panel {_BUTTON}:hover:enabled {{background:rgba(128,128,128,.15); box-shadow:none}}
.amp-panel {_BUTTON}:focus:enabled {{outline:none; box-shadow:none}}
.amp-panel {_BUTTON}:focus-visible:enabled {{outline:2px solid rgb({TINTS["blue"]})}}
.amp-panel {_BUTTON}.mod-active {{background:rgba(128,128,128,.2)}}
.amp-panel :is(.amp-chosen, .amp-field) {_BUTTON}.mod-active:enabled {{
  background:rgb(33,105,224); border-color:transparent; color:white; font-weight:600}}
.amp-panel {_WAITING}{_BUTTON} {{border:1px dashed rgb({TINTS["amber"]})}}
.amp-panel .amp-controls {{align-items:flex-start; gap:4px 16px}}
.amp-panel .amp-toggles {{display:block; flex:0 1 348px}}
.amp-panel .amp-choice {{{COLUMNS}}}
.amp-panel .amp-choice div, .amp-panel .amp-choice {_BUTTON} {{
  width:100%; min-width:0; padding-inline:0}}
.amp-panel .amp-coverage {{grid-template-columns:repeat(2,minmax(0,112px))}}
.amp-panel .amp-waiting {{display:none}}
.amp-panel:has({_WAITING}) .amp-waiting {{display:flex; overflow:hidden; animation:amp-delay .5s step-end}}
@keyframes amp-delay {{from {{visibility:hidden; height:0}}}}
"""
# ipywidgets gives its toggles no pressed state. A screen reader reads this text, which takes no room.
_SPOKEN = f"""
.amp-panel .mod-active::after {{content:" (selected)"; font-size:0}}
.amp-panel {_WAITING}::after {{content:" (waiting)"}}
"""
# The page opens More by itself, because a kernel that is running a cell would not answer.
_MORE = f"""
.amp-panel .amp-more {{display:none; flex-direction:column}}
.amp-panel:has(.amp-opens-more.mod-active) .amp-more {{display:flex}}
.amp-panel .amp-group {{
  display:grid; grid-template-columns:repeat(auto-fill, minmax(min(210px, 100%), 1fr)); gap:4px 16px;
  align-items:start; border-top:{RULE}; padding:2px 0 8px}}
.amp-panel.amp-panel .amp-more {{margin-top:8px; border-bottom:{RULE}}}
.amp-panel .amp-title, .amp-panel .amp-precision {{grid-column:1 / -1}}
.amp-panel .amp-field {{display:block; min-width:0}}
.amp-panel .amp-field > :first-child {{display:block; width:auto; height:auto; line-height:0}}
.amp-panel .amp-field.amp-field .widget-label {{
  {TYPE}; {MUTED}; font-size:11px; width:auto; height:17px; text-align:left; margin:0 0 1px; color:inherit}}
.amp-panel .amp-field .widget-toggle-buttons > div {{display:flex; flex-wrap:wrap; gap:4px}}
.amp-panel .amp-field input[type=text] {{
  {TYPE}; width:100%; height:28px; background:none; color:inherit; border:{RULE}; border-radius:6px}}
.amp-panel .amp-field input::placeholder {{color:inherit; opacity:.45}}
.amp-panel .amp-switch {{align-self:end}}
.amp-panel .amp-switch input[type=checkbox] {{flex:none; margin:0 8px 0 0}}
.amp-panel .amp-switch label.widget-label-basic {{
  {TYPE}; display:flex; align-items:center; height:28px; margin:0; color:inherit}}
"""


def style_sheet(name: str) -> str:
    """`name` is the class of one panel, whose plain copy stays hidden while the panel is on the page."""
    copy = f"body:has(.{name}) .{name}-copy {{display:none}}"
    return f"<style>{_FRAME}{_BUTTONS}{_SPOKEN}{_MORE}{copy}</style>"
