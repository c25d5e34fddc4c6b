"""Turns a cell into a torchrun script, with DDP or FSDP2."""

import re
from typing import Any

import libcst as cst

from amp_nb.export import script
from amp_nb.export.edits import Edits, call_of
from amp_nb.export.effects import Effect
from amp_nb.export.lockstep import check_lockstep, saves
from amp_nb.export.ownership import Ownership
from amp_nb.export.parsed_cell import argument, method_name, receiver, statements
from amp_nb.export.reach import Reach
from amp_nb.export.values import Defined, Made, Role, Value, last_name, path
from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import Plan

_SEEDS = {"random": "{}.seed(0)", "numpy": "{}.random.seed(0)"}


class Distribution:
    def __init__(self, reach: Reach, edits: Edits, plan: Plan) -> None:
        self.reach, self.edits, self.plan = reach, edits, plan
        self.effects, self.names, self.cell = reach.effects, reach.names, reach.cell
        self.steps = [step for step in reach.having(Effect.STEP) if method_name(step)]
        self.ownership = Ownership(
            self.names,
            (each for step in self.steps for each in self.names.having(Role.OPTIMIZER, receiver(step))),
        )

    def add(self) -> None:
        top = statements(self.cell.module)
        first = next((i for i, each in enumerate(top) if Effect.BACKWARD in self.effects.within(each)), None)
        if first is None or not self.steps:
            raise AmpError(
                "The cell runs no backward and optimizer step, so there is nothing to spread over processes. "
                "Put the whole training run in it, or leave out --nproc."
            )
        self._check()
        self._start()
        calls = self._model_calls(self.effects.reached(*top[first:]))
        if self.plan.request.strategy == "fsdp":
            self._fsdp(calls)
        else:
            self._ddp(calls)
        check_lockstep(self.reach, self._shard_loaders())
        for call in saves(self.reach):
            statement = self.cell.statement(call)
            if self.effects.within(statement) & Effect.MODULE or not isinstance(statement, cst.Expr):
                self.cell.refuse(
                    statement, "would run on one process only", "Give the save a line of its own"
                )
            self.edits.guards[statement] = "dist.get_rank() == 0"
            self.edits.after[statement].append("dist.barrier()")

    def _check(self) -> None:
        refuse = self.cell.refuse
        for node in self.reach.having(Effect.GRAD):
            refuse(node, "takes gradients that no process shares with the others", "Leave out --nproc")
        for step in self.steps:
            if self.effects.callees(step):
                refuse(step, "has a closure, whose loss would differ between processes", "Leave out --nproc")
        for call in self.reach.calls:
            called = {last_name(each) for each in self.names.of(call.func)}
            if called & {"init_process_group", "DistributedDataParallel", "DataParallel", "fully_shard"}:
                refuse(call, "is the cell's own parallelism", "Leave out --nproc")
        for text in self.cell.all(cst.SimpleString):
            if re.fullmatch(r"cuda:\d+", text.raw_value):
                refuse(text, "would put every process on one GPU", 'Write "cuda"')

    def _import(self, *lines: str) -> None:
        """The script's helpers use these names, so the cell must not mean something else by one."""
        scopes = self.names.scopes
        for line in lines:
            for name in line.rpartition("import ")[2].rpartition(" as ")[2].split(", "):
                for node in self.cell.all(cst.Name):
                    clashes = node.value == name and (
                        name == "dist" or scopes.key(node)[0] is self.cell.module
                    )
                    if (
                        clashes
                        and scopes.is_bound_here(node)
                        and not self.cell.enclosing(node, cst.ImportAlias)
                    ):
                        self.cell.refuse(node, "is a name that the script needs", "Rename it")
        self.edits.imports += lines

    def _start(self) -> None:
        self._import("import os", "import sys", "import torch.distributed as dist")
        on_gpu = self.plan.device == "cuda"
        start = script.START.format(backend="nccl" if on_gpu else "gloo")
        if on_gpu:
            start = 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))\n' + start
        start += "torch.manual_seed(0)  # every process has to make the same model and the same data\n"
        for alias in self.cell.all(cst.ImportAlias):
            if alias.evaluated_name in _SEEDS and isinstance(self.cell.parent[alias], cst.Import):
                self.edits.imports.append(f"import {self.cell.code(alias).strip(', ')}")
                start += _SEEDS[alias.evaluated_name].format(self.names.scopes.imported_key(alias)[1]) + "\n"
        self.edits.setup.insert(0, start)
        self.edits.ending.append("dist.barrier()\ndist.destroy_process_group()")

    def _model_calls(self, nodes: list[cst.CSTNode]) -> dict[cst.Call, set[Value]]:
        """The calls of the models that are trained."""
        calls = {}
        for node in nodes:
            if isinstance(node, cst.Call) and Effect.MODULE in self.effects.own(node):
                modules = set(self.names.having(Role.MODULE, node.func))
                trained = {each for each in modules if self.ownership.trains(each)}
                if trained and trained != modules and self.plan.request.strategy == "ddp":
                    trained = set()  # such as one evaluation function for a model and its frozen copy
                if trained:
                    calls[node] = trained
        models = set().union(*calls.values())
        for step in self.steps:
            for optimizer in self.names.having(Role.OPTIMIZER, receiver(step)):
                if optimizer not in self.ownership.inside(models):
                    self.cell.refuse(
                        step,
                        "may train parameters outside the models that are called, which would drift apart",
                        "Put them all in one module and call that",
                    )
        for call, modules in calls.items():
            if any(self.ownership.is_part(each, models - {each}) for each in modules):
                self.cell.refuse(
                    call, "calls a part of a model by itself", "Call it through the model's forward"
                )
        return calls

    def _ddp(self, calls: dict[cst.Call, set[Value]]) -> None:
        self._import(*script.DDP_IMPORTS)
        wrapper = self.edits.helper("ddp", script.DDP)
        for call in calls:
            self.edits.wrap(call.func, wrapper)

    def _fsdp(self, calls: dict[cst.Call, set[Value]]) -> None:
        self._import(*script.FSDP_IMPORTS)
        policy = (
            f"param_dtype=torch.{self.plan.dtype}, reduce_dtype=torch.float32, " if self.plan.autocast else ""
        )
        helper = self.edits.helper("fsdp", script.FSDP.format(device=self.plan.device, policy=policy))
        models = set().union(*calls.values())
        waiting = set(models)
        # Sharding replaces the parameters, so it comes just before the first optimizer is given them.
        made = [each.call for each in self.ownership.optimizers if isinstance(each, Made)]
        for optimizer in sorted(made, key=self.cell.order.__getitem__):
            for node in self.cell.walk(optimizer):
                if method_name(node) in ("parameters", "named_parameters"):
                    found = self.names.of(receiver(node)) & waiting
                    waiting -= found
                    lines = [f"{helper}({self.cell.code(receiver(node))})"] if found else []
                    self.edits.before[self.cell.statement(optimizer)] += lines
        for call, modules in calls.items():
            if modules & waiting:
                self.cell.refuse(
                    call,
                    "calls a model that cannot be sharded before its optimizer is made",
                    "Write model.parameters() in the optimizer's own line",
                )
        self._gather_states(models, min(self.cell.order[each] for each in made))

    def _gather_states(self, models: set[Value], sharded_from: int) -> None:
        sharded = {*models, *self.ownership.optimizers}
        for call in self.reach.calls:
            if self.cell.order[call] < sharded_from and not self.cell.enclosing(call, cst.FunctionDef):
                continue
            owners = self.names.of(receiver(call)) & sharded if method_name(call) else frozenset()
            copies = any(last_name(each) in ("save", "deepcopy") for each in self.names.of(call.func))
            if owners and owners <= models and method_name(call) == "state_dict":
                self._import(*script.WHOLE_STATE_IMPORTS)
                helper = self.edits.helper("whole_state_dict", script.WHOLE_STATE)
                self.edits.changes[call].append(lambda new, helper=helper: call_of(helper, new.func.value))  # type: ignore[misc]
                if any(call in self.cell.walk(each) for each in saves(self.reach)):
                    self.edits.hoisted[call] = (self.edits.fresh("weights"), False)
            elif (owners and method_name(call).endswith("state_dict")) or (
                copies and call.args and self.names.of(call.args[0].value) & sharded
            ):
                self.cell.refuse(
                    call, "would see one shard only", "Save model.state_dict(), or use --strategy ddp"
                )

    def _shard_loaders(self) -> list[cst.For]:
        """Only loops that train are sharded, so an evaluation covers all its data on every process."""
        loops = [
            loop
            for loop in self.reach.having(Effect.FETCH)
            if isinstance(loop, cst.For) and Effect.BACKWARD in self.effects.within(loop.body)
        ]
        for loop in loops:
            for node in self.effects.reached(loop.body):
                choice = self.cell.enclosing(node, cst.If, cst.For, cst.FunctionDef)
                if Effect.BACKWARD in self.effects.own(node) and isinstance(choice, cst.If):
                    self.cell.refuse(
                        node,
                        "may be skipped, so an evaluation could cover one shard only",
                        "Give evaluation its own loop",
                    )
        for source in dict.fromkeys(each for loop in loops for each in self._loaders_in(loop.iter)):
            for loader in self.names.having(Role.LOADER, source):
                self._check_loader(source, loader)
            self._import(*script.SHARD_IMPORTS)
            self.edits.wrap(source, self.edits.helper("shard", script.SHARD))
        self.edits.notes.append(
            "The training data is sharded, so figures from the training loop cover rank 0's share. "
            "Evaluation covers all its data."
            if loops
            else "The training loop iterates over no DataLoader, so its data is not sharded and every "
            "process does the same work. Write the loop as `for batch in loader`."
        )
        return loops

    def _loaders_in(self, node: Any) -> list[cst.CSTNode]:
        """The loaders themselves, under any `enumerate`, `zip` or progress bar."""
        if not self.names.having(Role.LOADER, node):
            return []
        if isinstance(node, cst.Call):
            return [each for arg in node.args for each in self._loaders_in(arg.value)] or [node]
        if isinstance(node, cst.Name):
            for other in self.cell.all(cst.Name):
                if other.value != node.value or not self.names.scopes.is_bound_here(other):
                    continue
                binding = self.cell.parent[self.cell.parent[other]]
                value = binding.item if isinstance(binding, cst.WithItem) else getattr(binding, "value", None)
                is_wrapper = (
                    isinstance(value, cst.Call)
                    and node not in self.cell.walk(value)
                    and any(self.names.having(Role.LOADER, arg.value) for arg in value.args)
                )
                if is_wrapper and self.names.scopes.key(other) == self.names.scopes.key(node):
                    return self._loaders_in(value)
        return [node]

    def _check_loader(self, source: cst.CSTNode, loader: Value) -> None:
        if not isinstance(loader, Made) or path(loader) != "torch.utils.data.dataloader.DataLoader":
            self.cell.refuse(
                source, "is not known to be a plain DataLoader", "Make it with DataLoader(...) here"
            )
        if argument(loader.call, 3, "sampler") or argument(loader.call, 4, "batch_sampler"):
            self.cell.refuse(loader.call, "has its own sampler, which cannot be sharded", "Use shuffle=True")
        given = argument(loader.call, 1, "batch_size")
        size, processes = self.cell.code(given) if given else "1", self.plan.request.nproc
        if size == "None" or (size.isdigit() and int(size) % processes):
            self.cell.refuse(
                loader.call, "has batches that do not split evenly", f"Use a multiple of {processes}"
            )
        for dataset in self.names.of(argument(loader.call, 0, "dataset")):
            kinds = self.names.lineage(dataset.maker) if isinstance(dataset, Made) else []
            if any(last_name(kind) == "IterableDataset" for kind in kinds if not isinstance(kind, Defined)):
                self.cell.refuse(
                    loader.call, "reads a stream, which cannot be sharded", "Use a map-style Dataset"
                )
