"""What many tests share: a real kernel, small models, and a picture of everything that a run may patch."""

import ast
import os
import re
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, ModuleType

import torch
from torch import nn

import amp_nb

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = str(ROOT / "amp_nb")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Reply:
    status: str = ""
    stdout: str = ""
    stderr: str = ""
    value: str | None = None  # the repr of the last expression
    traceback: str = ""
    error: str | None = None
    frames: list = field(default_factory=list)  # every display and update, as MIME bundles
    payloads: list = field(default_factory=list)

    @property
    def text(self):
        return self.frames[-1]["text/plain"]


class Kernel:
    """An ipykernel of this interpreter, in a process of its own."""

    def __init__(self, env=None):
        from jupyter_client import KernelManager
        from jupyter_client.kernelspec import KernelSpec

        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        self.manager = KernelManager()
        self.manager._kernel_spec = KernelSpec(
            argv=[sys.executable, "-m", "ipykernel", "-f", "{connection_file}"]
        )
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environ = {
            **os.environ,
            "PYTHONPATH": paths,
            "IPYTHONDIR": str(self.folder / ".ipython"),
            **(env or {}),
        }
        self.manager.start_kernel(env=environ, cwd=self.folder)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=120)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self._folder.cleanup()

    def run(self, code, interrupt_on=None, timeout=300):
        """Run a cell. Stop is pressed shortly after the cell prints `interrupt_on`."""
        reply = Reply()

        def receive(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                setattr(reply, content["name"], getattr(reply, content["name"]) + content["text"])
                if interrupt_on and interrupt_on in content["text"]:
                    time.sleep(0.05)
                    self.manager.interrupt_kernel()
            elif kind in ("display_data", "update_display_data"):
                reply.frames.append(content["data"])
            elif kind == "execute_result":
                reply.value = content["data"]["text/plain"]
            elif kind == "error":
                reply.traceback += re.sub(r"\x1b\[[0-9;:]*m", "", "\n".join(content["traceback"]))

        answer = self.client.execute_interactive(
            code, output_hook=receive, timeout=timeout, stop_on_error=False
        )
        content = answer["content"]
        reply.status, reply.error, reply.payloads = (
            content["status"],
            content.get("ename"),
            content.get("payload", []),
        )
        return reply

    def ok(self, code):
        reply = self.run(code)
        assert reply.status == "ok", reply.traceback or reply.stderr
        return reply

    def get(self, expression):
        """The value of an expression whose repr is a literal."""
        return ast.literal_eval(self.ok(f"print(repr(({expression})))").stdout)

    def report(self):
        return self.get("amp_nb.last_report().to_dict()")


def mlp(inputs=4, hidden=8, outputs=4):
    """A narrower Linear would run in fp32."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs))


def regression(rows=16, inputs=4):
    x = torch.randn(rows, inputs, generator=torch.Generator().manual_seed(1))
    return x, (x[:, :1] - 0.5 * x[:, 1:2]).repeat(1, 4)


def train(model, x, y, steps=5, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
    return loss.item()


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def same_bits(one, other):
    return one.keys() == other.keys() and all(
        one[name].dtype == other[name].dtype and torch.equal(one[name], other[name]) for name in one
    )


def codes(report):
    return {finding.code for finding in report.findings}


def warning_codes(report):
    return {finding.code for finding in report.warnings}


def unavoidable_warnings(precision):
    """What a healthy run on this GPU draws: a T4 only emulates bf16."""
    return set() if precision in amp_nb.detect("cuda").native else {"slow-hardware"}


def torch_state():
    """Equal before and after a run, if that run left nothing behind."""
    from amp_nb.compat.autograd import may_be_recomputed
    from amp_nb.compat.patches import REGISTRY
    from tests.support.settings import SETTINGS

    patches = list(REGISTRY)
    return {
        **{label: read() for label, read in SETTINGS.items()},
        "patches": sorted(x.label for x in patches if getattr(x.target, x.name, None) is x._stand_in),
        "owned": sorted(each.label for each in patches if each.owner is not None),
        # What a run must not change at all, or could change without registering it.
        "unregistered": sorted(
            f"{target.__name__}.{name}"
            for target in {each.target for each in patches if isinstance(each.target, type | ModuleType)}
            for name, value in vars(target).items()
            if isinstance(value, FunctionType) and value.__code__.co_filename.startswith(PACKAGE)
        ),
        "module hooks": len(nn.modules.module._global_forward_hooks),
        "grad": torch.is_grad_enabled(),
        "inference mode": torch.is_inference_mode_enabled(),
        "saved-tensor hooks": may_be_recomputed(),
        "profile": sys.getprofile() is None,
    }
