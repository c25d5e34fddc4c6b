"""What many tests share: a real kernel, small models, and a picture of everything that a run may patch."""

import ast
import os
import re
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

ROOT = Path(__file__).resolve().parents[2]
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


def mlp(inputs=4, hidden=8, outputs=1):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs))


def regression(rows=16, inputs=4):
    x = torch.randn(rows, inputs, generator=torch.Generator().manual_seed(1))
    return x, x[:, :1] - 0.5 * x[:, 1:2]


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


def torch_state():
    """Equal before and after a run, if that run left nothing behind."""
    from torch.optim import optimizer
    from torch.utils.data import dataloader

    owners = [
        torch.Tensor,
        nn.Module,
        nn.Conv2d,
        torch.optim.Optimizer,
        nn.functional,
        torch.autograd,
        torch.utils.checkpoint,
        torch.amp.GradScaler,
        torch.inference_mode,
        torch.autograd.profiler.record_function,
        torch.set_grad_enabled,
        torch.autograd.graph.saved_tensors_hooks,
        dataloader.DataLoader,
        dataloader._BaseDataLoaderIter,
    ]
    ours = [
        f"{owner.__name__}.{name}"
        for owner in owners
        for name, value in vars(owner).items()
        if "amp_nb" in str(getattr(getattr(value, "__code__", None), "co_filename", ""))
    ]
    return {
        "patches": ours,
        "autocast": [
            (torch.is_autocast_enabled(d), str(torch.get_autocast_dtype(d))) for d in ("cpu", "cuda")
        ],
        "cache": torch.is_autocast_cache_enabled(),
        "modes": torch._C._len_torch_dispatch_stack(),
        "hooks": len(optimizer._global_optimizer_pre_hooks) + len(optimizer._global_optimizer_post_hooks),
        "module hooks": len(nn.modules.module._global_forward_hooks),
        "default dtype": str(torch.get_default_dtype()),
        "tf32": torch.backends.cuda.matmul.fp32_precision,
        "cudnn": torch.backends.cudnn.benchmark,
        "profile": sys.getprofile() is None,
        "env": {name: value for name, value in os.environ.items() if name.startswith(("AMP", "XLA", "PJRT"))},
    }
