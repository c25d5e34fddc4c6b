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
print("matmul in", (x @ x.T).dtype)"""
CELLS = {"setup": SETUP, "panel": "%amp", "train": TRAIN, "default": "%amp fp16", "second panel": "%amp"}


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
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
            if LAB
            else "window.Jupyter?.notebook?.kernel?.info_reply.status == 'ok' && !!Jupyter.WidgetManager",
            polling=200,
        )
        yield Notebook(page, folder, cells)
        browser.close()
    assert not [url for url in requested if url.startswith("http") and "//127.0.0.1:" not in url]


def toggle(panel, name):
    return panel.locator(".widget-toggle-buttons button", has_text=name)


def expect_pressed(panel, name):
    expect(panel.locator(".widget-toggle-buttons button.mod-active")).to_have_text(name)


def expect_steps_to_rise(view):
    counting = re.compile(r"running\s*steps ([1-9][\d,]*) ")
    expect(view).to_contain_text(counting)
    first = counting.search(view.text_content())[1]
    expect(view).to_contain_text(re.compile(rf"running\s*steps (?!{first} )[1-9]"))


def train(notebook, panel):
    notebook.start("train")
    expect_steps_to_rise(notebook.output("train"))
    expect_steps_to_rise(panel)
    (notebook.folder / "stop").touch()
    notebook.finish("train")
    expect(panel).not_to_contain_text("running")
    return notebook.output("train")


def photograph(panel, name):
    if folder := os.environ.get("AMP_NB_SCREENSHOTS"):
        panel.screenshot(path=Path(folder) / f"{'lab' if LAB else 'notebook6'}-{name}.png")


def test_a_click_decides_the_next_run_which_shows_live(tmp_path):
    with open_notebook(tmp_path, CELLS) as notebook:
        notebook.run("setup")
        notebook.run("panel")
        panel = notebook.output("panel").locator(".amp-panel")
        expect_pressed(panel, "auto")

        toggle(panel, "bf16").click()
        expect(panel).to_contain_text("runs as %%amp bf16")
        summary = train(notebook, panel)
        expect(summary).to_contain_text("matmul in torch.bfloat16")
        expect(summary).to_contain_text("bfloat16 Linear ×2")
        expect(summary).not_to_contain_text("running")
        expect(panel).to_contain_text("bfloat16 Linear ×2")

        toggle(panel, "fp32").click()
        expect(panel).to_contain_text("runs as %%amp fp32")
        summary = train(notebook, panel)
        expect(summary).to_contain_text("matmul in torch.float32")
        expect(summary).to_contain_text("float32 Linear ×2")
        expect(panel.locator("tr", has_text="#2").last).to_contain_text("fp32")
        photograph(panel, "light")

        notebook.run("default")
        expect_pressed(panel, "fp16")
        notebook.run("second panel")
        second = notebook.output("second panel").locator(".amp-panel")
        toggle(second, "auto").click()
        expect_pressed(panel, "auto")

        panel.get_by_role("button", name="More").click()
        panel.get_by_label("--fused").check()
        expect(second).to_contain_text("runs as %%amp auto --fused")
        strategy = panel.get_by_label("--strategy")
        strategy.select_option("fsdp")
        expect(panel).to_contain_text("Error: --strategy fsdp needs several processes")
        expect(strategy).to_have_value("ddp")

        if LAB:
            notebook.use_dark_theme()
            photograph(panel, "dark")
        panel.evaluate("box => box.style.width = '600px'")
        photograph(panel, "narrow")
        for part in (panel, *panel.locator("div:has(> table)").all()):
            assert part.evaluate("part => part.scrollWidth <= part.clientWidth")
