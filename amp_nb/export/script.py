"""Turns a cell into a torchrun script, with DDP or FSDP2."""

import ast
import re

from amp_nb.export.additions import Additions
from amp_nb.export.lockstep import SAVES, check_lockstep
from amp_nb.export.source import Source, last_name, receiver
from amp_nb.export.standard_loop import OPTIMIZERS
from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import Plan

_START = """\
torch.distributed.init_process_group("{backend}")
if torch.distributed.get_rank() > 0:
    sys.stdout = open(os.devnull, "w")  # only rank 0 prints
torch.manual_seed(0)  # every process has to make the same model and the same data
"""
_SEEDS = {"random": "random.seed(0)\n", "numpy": "numpy.random.seed(0)\n"}
_END = "torch.distributed.barrier()\ntorch.distributed.destroy_process_group()"
_OWN_PARALLELISM = ("init_process_group", "DistributedDataParallel", "DDP", "DataParallel", "fully_shard")
_LOOP_WRAPPERS = ("enumerate", "zip", "tqdm", "islice")

_SHARD = '''\
def shard(loader, epochs=itertools.count()):
    """This process's share of each batch, in a new order each time if the loader shuffles."""
    data, processes = torch.utils.data, torch.distributed.get_world_size()
    if not isinstance(loader, data.DataLoader):
        print("The training loop reads no DataLoader, so every process does the same work.")
        return loader
    if type(loader.sampler) not in (data.SequentialSampler, data.RandomSampler) or not loader.batch_size:
        raise ValueError("Only a DataLoader over a map-style Dataset, with no sampler of its own, can be sharded.")
    if loader.batch_size % processes:
        raise ValueError("Make the batch size a multiple of the number of processes.")
    sampler = data.DistributedSampler(loader.dataset, shuffle=isinstance(loader.sampler, data.RandomSampler))
    sampler.set_epoch(next(epochs))
    kept = ("num_workers", "collate_fn", "pin_memory", "drop_last", "worker_init_fn")
    options = {name: getattr(loader, name) for name in kept}
    return data.DataLoader(loader.dataset, loader.batch_size // processes, sampler=sampler, **options)
'''

_DDP = '''\
def ddp(model, wrappers={}):
    """One wrapper for each model that trains. The model keeps its name and its state_dict keys."""
    if model not in wrappers and torch.is_grad_enabled() and any(w.requires_grad for w in model.parameters()):
        wrappers[model] = torch.nn.parallel.DistributedDataParallel(model)
    return wrappers.get(model, model)
'''

_FSDP = '''\
def fsdp(model):
    """Shard a model in place: each repeated block by itself, then the rest."""
    from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

    mesh = torch.distributed.init_device_mesh("$device", (torch.distributed.get_world_size(),))
    policy = MixedPrecisionPolicy(${policy}cast_forward_inputs=False)

    def share_statistics(norm, inputs):
        if not norm.training:
            for buffer in norm.buffers():
                torch.distributed.broadcast(buffer, 0)

    for module in model.modules():
        if getattr(module, "track_running_stats", False):
            module.register_forward_pre_hook(share_statistics)
        is_norm = "Norm" in type(module).__name__ and not list(module.children())
        if is_norm and not isinstance(module, FSDPModule):  # these stay in fp32
            fully_shard(module, mesh=mesh)
    lists = [each for each in model.modules() if isinstance(each, torch.nn.ModuleList)]
    blocks = [block for each in lists for block in each if not isinstance(block, torch.nn.ModuleList)]
    for module in [*reversed(blocks), model]:
        if not isinstance(module, FSDPModule):
            fully_shard(module, mesh=mesh, mp_policy=policy)
    return model
'''

_ON_RANK_0 = '''\
def on_rank_0(save):
    """Every process helps to gather sharded tensors, and one writes the file."""

    def whole(value):
        if isinstance(value, dict) and (items := {key: whole(each) for key, each in value.items()}):
            value = copy.copy(value)
            value.update(items)
        return value.full_tensor() if hasattr(value, "full_tensor") else value

    def call(first, *args, **kwargs):
        first = whole(first)
        if torch.distributed.get_rank() == 0:
            save(first, *args, **kwargs)
        torch.distributed.barrier()

    return call
'''

_CHECK_DRIFT = '''\
def check_for_drift(steps=collections.Counter()):
    """After an optimizer's 1st, 2nd, 4th... step, check that all processes still have the same weights."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def check(optimizer, args, kwargs):
        steps[id(optimizer)] += 1
        if steps[id(optimizer)].bit_count() > 1:
            return
        weights = [w for group in optimizer.param_groups for w in group["params"] if not hasattr(w, "to_local")]
        sums = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(sums, [f"{w.abs().sum().item():.5g}" for w in weights])
        if any(each != sums[0] for each in sums):
            raise RuntimeError("The processes' weights differ. Put all of them in one module, and call that.")

    return register_optimizer_step_post_hook(check)
'''


def add_script(source: Source, additions: Additions, plan: Plan, has_fp32_modules: bool) -> str | None:
    """Returns the name of the function that a model must go through, if there is one."""
    _check(source, plan)
    _start(source, additions, plan)
    additions.change_torch(_CHECK_DRIFT)
    check_lockstep(source, _shard_loops(source, additions, plan))
    for call in source.all(ast.Call):
        if SAVES.fullmatch(ast.unparse(call.func)):
            source.surround(call.func, f"{additions.define(_ON_RANK_0)}(", ")")
    if plan.request.strategy == "ddp":
        return additions.define(_DDP)
    gathers_16_bits = plan.autocast and not has_fp32_modules
    policy = f"param_dtype=torch.{plan.dtype}, reduce_dtype=torch.float32, " * gathers_16_bits
    _shard_models(source, additions.define(_FSDP, policy=policy))
    return None


def _check(source: Source, plan: Plan) -> None:
    if not (source.calls_of("backward") and source.calls_of("step")):
        raise AmpError(
            "The cell runs no backward and optimizer step, so there is nothing to spread over processes. "
            "Put the whole training run in it, or leave out --nproc."
        )
    for call in source.calls_of(*_OWN_PARALLELISM):
        source.refuse(call.lineno, "is the cell's own parallelism", "Leave out --nproc")
    for call in source.calls_of("LBFGS"):
        source.refuse(call.lineno, "decides by a loss that differs between processes", "Leave out --nproc")
    for text in source.all(ast.Constant):
        if re.fullmatch(r"cuda:\d+", str(text.value)):
            source.refuse(text.lineno, "would put every process on one GPU", 'Write "cuda"')
    for call in source.calls_of("deepcopy", "save_pretrained") if plan.request.strategy == "fsdp" else ():
        source.refuse(
            call.lineno, "would see one shard only", "Save model.state_dict(), or use --strategy ddp"
        )


def _start(source: Source, additions: Additions, plan: Plan) -> None:
    seeded = {alias.name for each in source.all(ast.Import) for alias in each.names} & _SEEDS.keys()
    start = _START.format(backend="nccl" if plan.device == "cuda" else "gloo")
    if plan.device == "cuda":
        start = 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))\n' + start
    additions.imports.update(("os", "sys", "torch"), seeded)
    additions.setup.insert(0, start + "".join(_SEEDS[name] for name in sorted(seeded)))
    additions.ending.append(_END)


def _shard_loops(source: Source, additions: Additions, plan: Plan) -> list[ast.For]:
    """Only a loop that always trains is sharded, so an evaluation covers all its data on every process."""
    loops = []
    pending, followed = source.calls_of("backward"), set()
    for call in pending:
        around = source.enclosing(call, ast.For, ast.If, ast.FunctionDef)
        if isinstance(around, ast.If):
            reason = "may be skipped, so an evaluation could cover one shard only"
            source.refuse(call.lineno, reason, "Give evaluation its own loop")
        elif isinstance(around, ast.For) and around not in loops:
            loops.append(around)
        elif isinstance(around, ast.FunctionDef) and around not in followed:
            followed.add(around)
            pending += source.calls_of(around.name)
    loaders = list(dict.fromkeys(each for loop in loops for each in _loaders_in(source, loop.iter)))
    for loader in loaders:
        source.surround(loader, f"{additions.define(_SHARD)}(", ")")
    additions.notes.append(
        f"A training DataLoader is sharded, so its batch size must be a multiple of {plan.request.nproc}, and "
        "figures from the training loop cover rank 0's share. Evaluation covers all its data."
        if loaders
        else "The training loop iterates over no DataLoader, so its data is not sharded and every "
        "process does the same work. Write the loop as `for batch in loader`."
    )
    return loops if loaders else []


def _loaders_in(source: Source, node: ast.expr) -> list[ast.expr]:
    """What may be a loader, under any `enumerate`, `zip` or progress bar."""
    if isinstance(node, ast.Call) and last_name(node.func) in _LOOP_WRAPPERS:
        given = node.args if last_name(node.func) == "zip" else node.args[:1]
        return [each for argument in given for each in _loaders_in(source, argument)]
    for bar in source.calls_of("tqdm"):
        binding = source.parent[bar]
        targets = getattr(binding, "targets", None) or [getattr(binding, "optional_vars", None)]
        if targets[0] and ast.unparse(targets[0]) == ast.unparse(node) and bar.end_lineno < node.lineno:  # type: ignore[operator]
            return _loaders_in(source, bar)
    is_counter = isinstance(node, ast.Call) and last_name(node.func) in ("range", "trange", "count")
    return [] if is_counter or isinstance(node, ast.List | ast.Tuple) else [node]


def _shard_models(source: Source, helper: str) -> None:
    """Sharding replaces the parameters, so it comes just before an optimizer is given them."""
    optimizers = source.calls_of(*OPTIMIZERS)
    given = [
        call for each in optimizers for call in source.calls_of("parameters", "named_parameters", within=each)
    ]
    if not given or not all(map(receiver, given)):
        raise AmpError(
            "--strategy fsdp shards a model as its optimizer is made. Write model.parameters() in the "
            "optimizer's own line, or use --strategy ddp."
        )
    for call in given:
        source.surround(call.func.value, f"{helper}(", ")")  # type: ignore[attr-defined]
