"""Photograph the panel, and its options, after real runs: `python -m docs.images.make_panel`.

Where the GPU's machine has no browser, add `--record FILE` there, and then `--replay FILE` here.
"""

import argparse
import json
import tempfile
from dataclasses import asdict
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell

import amp_nb

SETUP = """\
%load_ext amp_nb
import amp_nb, torch
from torch import nn
device = amp_nb.device()
width, side, batch, steps = (32, 8, 64, 80) if device.type == "cpu" else (256, 32, 512, 200)
patterns = torch.randn(10, 3, side, side, device=device)
def stage(inputs):
    return nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()"""
TRAIN = """\
torch.manual_seed(0)
model = nn.Sequential(
    *stage(3), *stage(width), nn.MaxPool2d(2), *stage(width), nn.AdaptiveAvgPool2d(4),
    nn.Flatten(), nn.LayerNorm(16 * width), nn.Linear(16 * width, 10),
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
for step in range(steps):
    labels = torch.randint(10, (batch,), device=device)
    images = patterns[labels] + side / 4 * torch.randn(batch, 3, side, side, device=device)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()"""
NATIVE_RUNS = ("fp32", "bf16", "fp16", "fp16 --channels-last")
EMULATED_RUNS = ("fp32", "fp32 --channels-last", "bf16 --emulate", "fp16 --emulate")
REPLAY = """\
%load_ext amp_nb
import json, pathlib
from amp_nb import Report
from amp_nb import Runtime
from amp_nb import backends
from amp_nb.session.history import STATE
from amp_nb.spec.options import parse
recorded = json.loads(pathlib.Path("runs.json").read_text())
fields = {key: tuple(v) if isinstance(v, list) else v for key, v in recorded["runtime"].items()}
backends.detect = lambda *_: Runtime(**{**fields, "host": "jupyter"})
for run in recorded["runs"]:
    STATE.record(Report.from_dict(run))
STATE.set_default(parse(STATE.last.label).request(STATE.default))
%amp"""


def record() -> str:
    shell, runtime = InteractiveShell.instance(), amp_nb.detect()
    shell.run_cell(SETUP).raise_error()
    for arguments in NATIVE_RUNS if "fp16" in runtime.native else EMULATED_RUNS:
        shell.run_cell(f"%%amp {arguments}\n{TRAIN}").raise_error()
    return json.dumps({**json.loads(amp_nb.history().to_json()), "runtime": asdict(runtime)})


def photograph(recorded: str) -> None:
    from tests.notebook.test_browser import expect, open_notebook

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "runs.json").write_text(recorded)
        with open_notebook(Path(folder), {"panel": REPLAY}, device_scale_factor=2) as notebook:
            notebook.run("panel")
            panel = notebook.output("panel").locator(".amp-panel")
            expect(panel).to_contain_text("#4")
            panel.screenshot(path=Path(__file__).with_name("panel.png"))
            notebook.use_dark_theme()
            panel.get_by_role("button", name="More").click()
            notebook.page.mouse.move(0, 0)
            top, options = panel.bounding_box(), panel.locator(".amp-more")
            expect(options).to_be_visible()
            area = options.bounding_box()
            clip = {**top, "height": area["y"] + area["height"] - top["y"]}
            notebook.page.screenshot(path=Path(__file__).with_name("more.png"), clip=clip)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path)
    parser.add_argument("--replay", type=Path)
    given = parser.parse_args()
    if given.record:
        given.record.write_text(record())
    else:
        photograph(given.replay.read_text() if given.replay else record())
