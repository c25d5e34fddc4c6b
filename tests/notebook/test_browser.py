"""Chromium drives a real notebook: JupyterLab where it is installed, and otherwise Notebook 6.

Set AMP_NB_SCREENSHOTS to a folder to keep pictures of the panel.
"""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

nbformat = pytest.importorskip("nbformat")
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
LAB = find_spec("jupyterlab") is not None
PATIENCE_SECONDS = 120

pytestmark = [
    pytest.mark.browser,
    pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH"),
    pytest.mark.skipif(not LAB and not find_spec("notebook"), reason="needs jupyterlab or notebook 6"),
]

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
LAB_CONFIG = {
    "news_url": None,
    "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
    "extension_manager": "readonly",
    "expose_app_in_browser": True,
}
LAB_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "extensionmanager-extension/plugin": {"enabled": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}

SETUP = """\
%load_ext amp_nb
import time
from pathlib import Path
import torch
from torch import nn
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x, y = torch.randn(16, 8), torch.randn(16, 1)"""
# The loop runs until the test has seen enough, however slow the machine is.
TRAIN = """\
%%amp
while not Path("stop").exists():
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    time.sleep(0.02)
Path("stop").unlink()
print("trained")"""
PLOT = """\
from IPython.display import clear_output
for epoch in range(3):
    nn.functional.mse_loss(model(x), y).backward()
    clear_output(wait=True)
    print("epoch", epoch)"""
CELLS = {
    "setup": SETUP,
    "panel": "%amp",
    "train": TRAIN,
    "queued": f"%%amp --env XLA_FLAGS={'long' * 30}\nmodel(x);",
    "plot": PLOT,
    "second panel": "%amp",
    "way back": "%load_ext amp_nb\n%amp",
}


class Notebook:
    """An open notebook, worked with the mouse and the keyboard."""

    def __init__(self, page, folder, cells):
        self.page, self.folder, self._names = page, folder, list(cells)

    def cell(self, name):
        return self.page.locator(".jp-Notebook .jp-Cell" if LAB else ".code_cell").nth(
            self._names.index(name)
        )

    def output(self, name):
        return self.cell(name).locator(".jp-OutputArea" if LAB else ".output")

    def start(self, name):
        self.cell(name).locator(".cm-content" if LAB else ".CodeMirror-code").click()
        before = self._prompt(name).inner_text()
        self.page.keyboard.press("Control+Enter")
        expect(self._prompt(name)).not_to_have_text(before)

    def finish(self, name):
        expect(self._prompt(name)).to_have_text(re.compile(r"\[\d+\]"))

    def run(self, name):
        self.start(name)
        self.finish(name)

    def restart_kernel(self):
        lab = "jupyterapp.shell.currentWidget.sessionContext.restartKernel()"
        self.page.evaluate(f"void {lab if LAB else 'Jupyter.notebook.kernel.restart()'}")

    def shut_down_kernel(self):
        """It waits for the server, or a reloaded page would be given the session that is still ending."""
        lab = "jupyterapp.shell.currentWidget.sessionContext.shutdown()"
        classic = "new Promise((done, failed) => Jupyter.notebook.session.delete(done, failed))"
        self.page.evaluate(f"{lab if LAB else classic}.then(() => null)")

    def wait_for_kernel(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
            if LAB
            else "window.Jupyter?.notebook?.kernel?.info_reply.status == 'ok' && !!Jupyter.WidgetManager",
            polling=200,
        )

    def save_and_reopen(self):
        lab = "jupyterapp.shell.currentWidget.context.save()"
        self.page.evaluate(f"{lab if LAB else 'Jupyter.notebook.save_notebook()'}.then(() => null)")
        self.page.reload()
        self.wait_for_kernel()

    def use_dark_theme(self):
        self.page.evaluate("jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def _prompt(self, name):
        return self.cell(name).locator(".jp-InputPrompt" if LAB else ".input_prompt")


@contextmanager
def server(folder):
    """A notebook server on loopback, with none of the user's settings. Yields the notebook's address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    token, home = secrets.token_hex(16), folder / ".jupyter"
    options = {"ip": "127.0.0.1", "port": port, "open_browser": False, "allow_root": True}
    if LAB:
        options["jpserver_extensions"] = {"jupyter_lsp": False}
        config = {"ServerApp": options, "LabApp": LAB_CONFIG}
    else:
        config = {"NotebookApp": options}
    files = {f"lab/user-settings/@jupyterlab/{k}.jupyterlab-settings": v for k, v in LAB_SETTINGS.items()}
    for name, data in {"config.json": config, **files}.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(json.dumps(data))
    places = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    env = {**os.environ, **dict.fromkeys(places, str(home)), "JUPYTER_TOKEN": token, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "jupyterlab" if LAB else "notebook", f"--config={home / 'config.json'}"]
    with (home / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (address := re.search(r"http://127\.0\.0\.1:\d+", (home / "log").read_text())):
            assert process.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.2)
        yield f"{address[0]}/{'doc/tree' if LAB else 'notebooks'}/train.ipynb?token={token}"
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()


@contextmanager
def open_notebook(folder, cells, **page_options):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    sources = [nbformat.v4.new_code_cell(source) for source in cells.values()]
    nbformat.write(nbformat.v4.new_notebook(cells=sources, metadata=kernel), folder / "train.ipynb")
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with server(folder) as address, playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1250, "height": 2200}, **page_options)
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(address)
        notebook = Notebook(page, folder, cells)
        notebook.wait_for_kernel()
        yield notebook
        browser.close()
    assert not [url for url in requested if url.startswith("http") and "//127.0.0.1:" not in url]


def toggle(panel, name):
    return panel.locator(".amp-choice button", has_text=name)


def expect_chosen(panel, name):
    expect(panel.locator(".amp-toggles .amp-chosen button.mod-active")).to_have_text(name)


def expect_steps_to_rise(view):
    counting = re.compile(r"running.*?steps ([1-9][\d,]*) ")
    expect(view).to_contain_text(counting)
    first = counting.search(view.text_content())[1]
    expect(view).to_contain_text(re.compile(rf"running.*?steps (?!{first} )[1-9]"))


def photograph(panel, name):
    if folder := os.environ.get("AMP_NB_SCREENSHOTS"):
        panel.screenshot(path=Path(folder) / f"{'lab' if LAB else 'notebook6'}-{name}.png")


def clicks_during_a_run(notebook, panel):
    """The last one decides the queued cell. More needs no kernel to open."""
    toggle(panel, "fp32").click()
    expect(panel).to_contain_text("runs as %%amp fp32")
    if LAB:  # ipywidgets 7 replaces a toggle as it is clicked
        expect(toggle(panel, "fp32")).to_be_focused()
    notebook.run("queued")
    notebook.start("train")
    expect_steps_to_rise(notebook.output("train"))
    expect_steps_to_rise(panel)
    for name in ("fp16", "bf16", "fp16", "bf16"):
        toggle(panel, name).click()
    # A recent JupyterLab delivers clicks at once. Other front ends make them wait for the cell.
    applied = panel.locator(".amp-chosen", has_text="bf16")
    expect(
        panel.get_by_text("Your last click applies").or_(applied).locator("visible=true").first
    ).to_be_visible()
    photograph(panel, "waiting")
    expect(panel.get_by_role("button", name="Clear")).to_be_disabled()
    panel.get_by_role("button", name="More").click()
    expect(panel.get_by_label("Loss scale")).to_be_visible()
    notebook.start("queued")
    (notebook.folder / "stop").touch()
    notebook.finish("queued")
    expect(notebook.output("train")).to_contain_text("fp32 on cpu")
    expect(notebook.output("train")).not_to_contain_text("running")
    expect(notebook.output("queued")).to_contain_text("bf16 on cpu")
    expect_chosen(panel, "bf16")
    expect(toggle(panel, "bf16")).to_have_accessible_name(re.compile(r"bf16\s*\(selected\)"))
    expect(panel.get_by_text("Your last click applies")).to_be_hidden()
    expect(panel.locator("td:first-child", has_text="#")).to_have_text(["#1", "#2", "#3"])


def every_cell_with_clear_output(notebook, panel):
    toggle(panel, "every cell").click()
    expect(panel).to_contain_text("Every cell that runs a model")
    notebook.run("plot")
    expect(notebook.output("plot")).to_contain_text(re.compile(r"epoch 2.*bf16 on cpu", re.DOTALL))
    with notebook.page.expect_download() as download:
        panel.get_by_role("button", name="Save as JSON").click()
        panel.get_by_role("link", name="Download").click()
    assert len(json.loads(Path(download.value.path()).read_text())["runs"]) == 4


def mistakes_under_more(notebook, panel):
    notebook.run("second panel")
    panel.get_by_label("Fused optimizer").check()
    expect(notebook.output("second panel").locator(".amp-panel")).to_contain_text("%%amp bf16 --fused")
    panel.get_by_label("Loss scale").fill("1000")
    toggle(panel, "fp16").click()
    expect_chosen(panel, "fp16")
    expect(panel.locator(".amp-loss-scale")).to_contain_text("Did you mean 1024?")
    expect(panel.get_by_label("Loss scale")).to_have_value("")


def dark_and_narrow(notebook, panel):
    """The queued cell's long option must not push the history's figures out of view."""
    photograph(panel, "light")
    if LAB:
        notebook.use_dark_theme()
        photograph(panel, "dark")
    panel.evaluate("box => box.style.width = '600px'")
    for part in (panel, *panel.locator("div:has(> table)").all()):
        assert part.evaluate("part => part.scrollWidth <= part.clientWidth")
    panel.evaluate("box => box.style.width = '320px'")
    photograph(panel, "narrow")
    button, caption = toggle(panel, "fp16"), panel.locator(".amp-toggles .amp-nb span").last
    assert button.bounding_box()["x"] == pytest.approx(caption.bounding_box()["x"], abs=2)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """Starting a server, a browser and a kernel takes longer than all the tests, so they share them, in order."""
    with open_notebook(tmp_path_factory.mktemp("notebook"), CELLS) as opened:
        opened.run("setup")
        opened.run("panel")
        yield opened


@pytest.fixture
def panel(notebook):
    return notebook.output("panel").locator(".amp-panel")


def visible(output, text):
    return output.get_by_text(text).locator("visible=true")


def test_a_day_with_the_panel(notebook, panel):
    expect_chosen(panel, "auto")
    clicks_during_a_run(notebook, panel)
    every_cell_with_clear_output(notebook, panel)
    mistakes_under_more(notebook, panel)
    dark_and_narrow(notebook, panel)


def test_after_a_page_reload_the_panel_works_and_follows_new_runs(notebook, panel):
    notebook.save_and_reopen()
    toggle(panel, "bf16").click()
    expect_chosen(panel, "bf16")
    notebook.start("train")
    expect_steps_to_rise(panel)
    (notebook.folder / "stop").touch()
    notebook.finish("train")
    expect(panel).not_to_contain_text("running")
    expect(panel.locator(".amp-history tr").last).to_contain_text("bf16")
    expect(visible(notebook.output("panel"), "No controls")).to_have_count(0)
    photograph(notebook.output("panel"), "reloaded")


def test_after_a_shutdown_the_panel_keeps_its_history_and_says_how_to_get_it_back(notebook, panel):
    output = notebook.output("panel")
    notebook.run("queued")
    latest = panel.locator(".amp-history td:first-child").last.inner_text()
    notebook.shut_down_kernel()
    expect(visible(output, "To get them back, run")).to_have_count(1)
    expect(toggle(panel, "bf16")).to_be_hidden()
    expect(visible(output, latest)).to_have_count(1)
    photograph(output, "shut-down")
    notebook.save_and_reopen()
    expect(visible(output, "To get them back, run")).to_have_count(1)
    expect(visible(output, re.compile(r"As of [\d-]+ \d+:\d+"))).to_have_count(1)
    photograph(output, "reopened")


def test_those_lines_bring_the_controls_back_until_a_restart(notebook):
    notebook.run("way back")
    output = notebook.output("way back")
    expect_chosen(output, "auto")
    notebook.restart_kernel()
    expect(visible(output, "To get them back, run")).to_have_count(1)
    expect(toggle(output, "bf16")).to_be_hidden()
