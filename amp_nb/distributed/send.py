"""Checks that a cell can run in several processes, and writes down all that they need."""

import ast
import linecache
import math
import os
import sys
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import cloudpickle
import torch

from amp_nb.backends import backend_for
from amp_nb.distributed.randomness import state_for_workers
from amp_nb.distributed.settings import read_settings
from amp_nb.distributed.shared_folder import Job, SharedFolder
from amp_nb.distributed.variables import Needs
from amp_nb.distributed.watch import TIMEOUT_FLAG
from amp_nb.precision.cures import SavedCures
from amp_nb.session.runner import Resumption
from amp_nb.spec.advice import choices
from amp_nb.spec.environment import shown
from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import Plan
from amp_nb.state.cells import Cell

DEFAULT_TIMEOUT = 120.0
MAX_PROCESSES_PER_CORE = 4
_GRADIENT_WORDS = {"grad", "clip_grad_norm_", "clip_grad_value_", "unscale_"}


def check(plan: Plan) -> None:
    request, ranks, gpus = plan.request, plan.request.nproc, plan.runtime.device_count
    if sys.platform == "win32" or not torch.distributed.is_available():
        raise AmpError("--nproc needs torch.distributed on Linux or macOS. Leave it out.")
    if plan.device not in ("cpu", "cuda"):
        raise AmpError(f"--nproc runs on CUDA GPUs or the CPU, not on {plan.device}. Leave it out.")
    if plan.device == "cuda" and ranks > gpus:
        fewer = f"Use --nproc {gpus}" if gpus > 1 else "Leave out --nproc"
        raise AmpError(
            f"--nproc {ranks} needs a GPU for each process, and this runtime has {gpus}. "
            f"{fewer}, or add --device cpu."
        )
    if plan.device == "cpu" and ranks > (most := MAX_PROCESSES_PER_CORE * (os.cpu_count() or 1)):
        raise AmpError(f"--nproc {ranks} is far more than this machine has cores for. Use {most} or fewer.")
    if request.strategy != "ddp" and plan.casts_weights:
        raise AmpError(
            f"--strategy {request.strategy} keeps the weights in fp32, which {plan.precision} does not. "
            f"Use {choices(plan.runtime, 'fp32', 'bf16', 'fp16')}."
        )
    if request.strategy != "ddp" and plan.policy.fp8_linears:
        raise AmpError(f"fp8 needs whole weights, which --strategy {request.strategy} shards. Leave it out.")
    if request.strategy == "deepspeed" and find_spec("deepspeed") is None:
        raise AmpError("--strategy deepspeed needs DeepSpeed. Run %pip install deepspeed.")


def timeout_of(plan: Plan) -> float:
    typed = dict(plan.request.env).get(TIMEOUT_FLAG, os.environ.get(TIMEOUT_FLAG, DEFAULT_TIMEOUT))
    try:
        if 0 < float(typed) < math.inf:
            return min(float(typed), 1e7)
    except ValueError:
        pass
    raise AmpError(f"{TIMEOUT_FLAG}={typed} is not a time. Give a number of seconds, such as 600.")


def gpu_of(plan: Plan) -> int | None:
    if plan.device != "cuda":
        return None
    return torch.cuda.current_device() if plan.runtime.device_index is None else plan.runtime.device_index


def send(plan: Plan, cell: Cell, namespace: dict[str, Any], folder: SharedFolder) -> list[Any]:
    """Returns the objects that were sent, in the order in which the workers number them."""
    code = compile(cell.source, cell.filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    needs = Needs(code, namespace)
    try:
        needs.packer.write(folder.variables)
    except Exception as error:
        raise AmpError(
            f"The cell's tensors cannot be written to {folder.path.parent} ({error}). "
            "Free some space there, or make them inside the cell."
        ) from None
    sources = {name: linecache.getlines(name) for name in needs.filenames if not os.path.exists(name)}
    request = replace(plan.request, env=shown(plan.request.env))  # a rank has the values in its environment
    job = Job(
        plan=replace(plan, request=request, runtime=replace(plan.runtime, device_index=None)),
        filename=cell.filename,
        digest=cell.digest,
        sources={**sources, cell.filename: cell.source.splitlines(keepends=True)},
        submodules=needs.submodules(),
        reads_gradients=not _GRADIENT_WORDS.isdisjoint(needs.words),
        timeout=timeout_of(plan),
        random_state=state_for_workers(backend_for(plan.runtime), gpu_of(plan)),
        settings=read_settings(),
        scale=Resumption.loaded.state_dict() if Resumption.loaded else None,
        loaded_cures=SavedCures.loaded,
    )
    folder.job.write_bytes(cloudpickle.dumps(job))
    return needs.objects
