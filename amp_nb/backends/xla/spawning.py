"""Refuses a cell that starts TPU processes of its own, which torch_xla forbids once a run has started XLA."""

import ast
import inspect
import multiprocessing
import os
import textwrap
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType

from amp_nb.spec.errors import AmpError

# As (package, function).
LAUNCHERS = {("torch_xla", "launch"), ("torch_xla", "spawn"), ("accelerate", "notebook_launcher")}
LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
SPAWNING_STRATEGIES = ("XLAStrategy", "XLAFSDPStrategy")
CURE = (
    "Run it without %%amp, before anything else in the kernel uses the TPU, and write "
    "`with amp_nb.amp():` inside the function that each process runs."
)
_UNKNOWN = object()


def refuse_own_processes(variables: Mapping[str, object], source: str, devices: int) -> None:
    if multiprocessing.parent_process() is not None or "TORCHELASTIC_RUN_ID" in os.environ:
        return  # this is one of those processes
    if launcher := _Search(variables, source, devices).launcher():
        spread = f" Or call a plain loop under %%amp --nproc {devices}, which needs no processes."
        raise AmpError(
            f"This code starts its own XLA processes with {launcher}, which fails once amp_nb has started XLA "
            f"in this one. {CURE}{spread if devices > 1 else ''}"
        )


def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(textwrap.dedent(source))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _covered(tree: ast.Module) -> list[ast.stmt]:
    """A `with` block's source is its line number and then its whole file, of which only the block runs."""
    line = getattr(getattr(tree.body[0], "value", None), "value", None) if tree.body else None
    blocks = (node for node in ast.walk(tree) if isinstance(node, ast.With) and type(line) is int)
    return next((block.body for block in blocks if block.lineno - 1 == line), tree.body)


class _Search:
    """Looks through the cell, and through the user's functions that it names."""

    def __init__(self, variables: Mapping[str, object], source: str, devices: int) -> None:
        self._variables, self._devices = variables, devices
        self._imported: dict[str, str] = {}  # dotted names, by the name that the code uses
        self._functions: dict[str, ast.FunctionDef] = {}
        self._cell = _covered(self._read(source))

    def _read(self, source: str) -> ast.Module:
        tree = _parsed(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                self._functions[node.name] = node
            elif isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                self._imported.update({each.asname or each.name: prefix + each.name for each in node.names})
        return tree

    def launcher(self) -> str | None:
        for node in self._reachable():
            if isinstance(node, ast.Call) and self._spawns(node):
                return ast.unparse(node.func)
            if isinstance(node, ast.Attribute) and self._is_spawning_trainer(node.value):
                return ast.unparse(node.value)
        return None

    def _reachable(self) -> Iterator[ast.AST]:
        waiting: list[ast.AST] = list(self._cell)
        followed: set[str] = set()
        while waiting:
            yield (node := waiting.pop())
            if isinstance(node, ast.Name) and node.id not in followed:
                followed.add(node.id)
                waiting += self._body_of(node.id)
            elif not isinstance(node, ast.FunctionDef):  # defining a function does not run it
                waiting += ast.iter_child_nodes(node)

    def _body_of(self, name: str) -> list[ast.stmt]:
        value = self._variables.get(name)
        if name not in self._functions and type(value) is FunctionType and value.__module__ == "__main__":
            try:
                self._read(inspect.getsource(value))
            except OSError:
                return []
        return self._functions[name].body if name in self._functions else []

    def _dotted_name(self, node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            return f"{self._dotted_name(node.value)}.{node.attr}"
        if not isinstance(node, ast.Name):
            return ""
        if node.id in self._imported:
            return self._imported[node.id]
        value = self._variables.get(node.id)
        if issubclass(
            type(value), ModuleType
        ):  # type() rather than isinstance, which would wake a lazy proxy
            return vars(value).get("__name__", node.id)
        if issubclass(type(value), FunctionType | type):
            return f"{value.__module__}.{getattr(value, '__name__', node.id)}"
        return node.id

    def _value_of(self, node: ast.expr) -> object:
        if isinstance(node, ast.Name):
            value = self._variables.get(node.id)
            return value if type(value) in (int, bool, str, list) else _UNKNOWN
        try:
            return ast.literal_eval(node)
        except (ValueError, TypeError):
            return _UNKNOWN

    def _spawns(self, call: ast.Call) -> bool:
        words = self._dotted_name(call.func).split(".")
        given = {keyword.arg: self._value_of(keyword.value) for keyword in call.keywords}
        if (words[0], words[-1]) in LAUNCHERS:
            return given.get("nprocs") != 1 and given.get("debug_single_process") is not True
        if words[0] in LIGHTNING and words[-1] in ("Trainer", "Fabric"):
            devices = given.get("devices", "auto")
            is_one = len(devices) == 1 if isinstance(devices, list) else devices in (1, "1")
            return self._devices > 1 and not is_one and given.get("accelerator") != "cpu"
        return False

    def _is_spawning_trainer(self, node: ast.expr) -> bool:
        value = self._variables.get(node.id) if isinstance(node, ast.Name) else None
        is_lightnings = type(value).__module__.partition(".")[0] in LIGHTNING
        return is_lightnings and type(getattr(value, "strategy", None)).__name__ in SPAWNING_STRATEGIES
