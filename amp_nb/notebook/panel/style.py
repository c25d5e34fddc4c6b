"""The look of the panel's controls. Widget styles cannot reach a pressed toggle or round a corner."""

from amp_nb.notebook.panel.content import TOGGLE_BOX
from amp_nb.views.blocks import FRAME, MONO, RULE, TYPE

STYLE = f"""<style>
.amp-panel.amp-panel {{{FRAME}; padding-bottom:12px}}
.amp-panel.amp-panel > * {{margin:0; flex:none; overflow:visible}}
.amp-panel .widget-html-content {{min-width:0; line-height:normal}}
.amp-panel .amp-row {{flex-wrap:wrap; align-items:center; gap:4px 8px}}
.amp-panel .amp-row > * {{margin:0; width:auto}}
.amp-panel .jupyter-button.jupyter-button {{
  {TYPE};
  background:none; color:var(--jp-widgets-color, inherit); border:{RULE}; border-radius:6px;
  box-shadow:none; outline:none; height:28px; line-height:26px}}
.amp-panel .jupyter-button.jupyter-button:hover:enabled {{background:rgba(128,128,128,.15); box-shadow:none}}
.amp-panel .jupyter-button.jupyter-button:focus:enabled {{outline:none; box-shadow:none}}
.amp-panel .jupyter-button.jupyter-button:focus-visible:enabled {{outline:2px solid rgb(56,132,255)}}
.amp-panel .jupyter-button.jupyter-button.mod-active {{background:rgba(128,128,128,.2)}}
.amp-panel .widget-toggle-buttons .jupyter-button.jupyter-button {{{TOGGLE_BOX}}}
.amp-panel .widget-toggle-buttons .jupyter-button.jupyter-button.mod-active:enabled {{
  background:rgb(33,105,224); border-color:transparent; color:white; font-weight:600}}
.amp-panel .amp-more {{
  display:grid; grid-template-columns:repeat(auto-fill, minmax(220px, 1fr)); gap:4px 14px; margin-top:8px}}
.amp-panel .amp-more > * {{margin:0; width:auto}}
.amp-panel .amp-more .widget-label {{width:92px; text-align:left}}
.amp-panel .amp-more label, .amp-panel .amp-switches label {{{MONO}}}
.amp-panel .amp-switches {{margin:4px 0; gap:0 16px}}
.amp-panel .amp-switches label {{display:flex; align-items:center}}
.amp-panel.amp-panel > .amp-row {{margin-top:4px}}
</style>"""
