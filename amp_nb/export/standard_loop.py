"""Rewrites the standard loop as people write it by hand, with autocast blocks and a GradScaler.

A cell qualifies only if every use of its models and gradients is in plain sight. Any other gets the preamble.
"""

import ast
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from amp_nb.export.additions import Additions
from amp_nb.export.preamble import TO_FP32
from amp_nb.export.source import Source, last_name, names_in, receiver
from amp_nb.spec.plan import Plan
from amp_nb.state.optimizer_state import weights_of
from amp_nb.state.reachable import is_users

OPTIMIZERS = {name for name in torch.optim.__all__ if name[0].isupper()}
# Binary cross-entropy without logits is left out, as CUDA's autocast refuses it.
_LOSSES = re.compile(
    r"(CrossEntropy|MSE|L1|NLL|SmoothL1|Huber|KLDiv|BCEWithLogits)Loss"
    r"|cross_entropy|(mse|l1|nll|smooth_l1|huber)_loss|kl_div|binary_cross_entropy_with_logits"
)
_CLIPPERS = ("clip_grad_norm_", "clip_grad_value_")
_RUNS_NO_MODEL = re.compile(r"to|cuda|cpu|train|eval|zero_grad|(named_)?parameters|(load_)?state_dict")
_SAME_UNDER_AUTOCAST = re.compile(
    r"to|cuda|cpu|float|long|detach|item|size|len|view|reshape|flatten|(un)?squeeze|permute|transpose"
    r"|argmax|max|mean|sum|eq|abs|square|pow|sigmoid|(log_)?softmax|append"
)
_TOUCHES_GRADIENTS = re.compile(r"grad|backward|clip_grad\w*")
_DEFERRED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_NOT_INDENTABLE = (ast.MatMult, ast.Lambda, ast.comprehension, ast.Await)
_LOOPS = (ast.For, ast.While)


class NotStandard(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise NotStandard


class StandardLoop:
    """Making one raises NotStandard for a cell of any other shape."""

    def __init__(self, source: Source, namespace: Mapping[str, Any]) -> None:
        self._source = source
        assigned = names_in(source.tree, ast.Store)
        self._live = {name: namespace[name] for name in names_in(source.tree) - assigned if name in namespace}
        self._made = {
            ast.unparse(each.targets[0]): each.value
            for each in source.all(ast.Assign)
            if isinstance(each.value, ast.Call)
        }
        self._models = {receiver(call) for call in source.calls_of("parameters", "train", "eval")}
        self._models |= {name for name, value in self._live.items() if _has_weights(value)}
        self._calls = [call for call in source.all(ast.Call) if ast.unparse(call.func) in self._models]
        self._forwards = list(dict.fromkeys(source.enclosing(call, ast.stmt) for call in self._calls))
        self._backward: Any = None
        self._step: Any = None
        self._clip: Any = None
        _require(self._calls and all(name.isidentifier() for name in self._models))
        self._check_nothing_is_hidden(assigned)
        for statement in self._forwards:
            self._check_forward(statement)
        if source.calls_of("backward", "step"):
            self._find_training_step()
        found: list[Any] = [self._backward, self._clip]
        expected = {each.value.func for each in found if each}
        words = (*source.all(ast.Attribute), *source.all(ast.Name))
        _require(all(each in expected for each in words if _TOUCHES_GRADIENTS.fullmatch(last_name(each))))

    def _check_nothing_is_hidden(self, assigned: set[str]) -> None:
        source = self._source
        _require(not source.calls_of("autocast"))
        _require(all(re.match(r"\s*(!|%matplotlib|%pip)", source.lines[n - 1]) for n in source.ipython_lines))
        for name in source.all(ast.Name):
            user = source.parent[name]
            is_called = isinstance(user, ast.Call) and user.func is name
            if name.id in self._models and isinstance(name.ctx, ast.Load):
                _require(is_called or _RUNS_NO_MODEL.fullmatch(last_name(user)))
                _require(not source.enclosing(name, *_DEFERRED))
            elif is_called and not self._is_loss(user) and source.enclosing(name, *_LOOPS):
                # An object that is called may be another model, and an earlier cell's function may run one.
                value = self._live.get(name.id, len)
                _require(
                    name.id not in assigned and not is_users(getattr(value, "__module__", None) or "sys")
                )

    def _check_forward(self, statement: Any) -> None:
        source = self._source
        _require(
            isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr) and source.stands_alone(statement)
        )
        _require(not isinstance(statement, ast.Expr) or statement is not source.tree.body[-1])
        _require(not any(isinstance(node, _NOT_INDENTABLE) for node in ast.walk(statement)))
        texts = (*source.all(ast.Constant, statement), *source.all(ast.JoinedStr, statement))
        _require(all(each.lineno == each.end_lineno for each in texts))
        for call in source.all(ast.Call, statement):
            is_known = (
                _SAME_UNDER_AUTOCAST.fullmatch(last_name(call.func)) or last_name(call.func) == "backward"
            )
            _require(is_known or call in self._calls or self._is_loss(call))

    def _find_training_step(self) -> None:
        """One backward, and then one step: in the same block, or under an `if` there for accumulation."""
        source = self._source
        steps = [call for call in source.calls_of("step") if self._is_optimizer(receiver(call))]
        self._backward, self._step = map(self._only_statement, (source.calls_of("backward"), steps))
        optimizer = receiver(self._step.value)
        loop, block = source.parent[self._backward], source.parent[self._step]
        _require(isinstance(loop, _LOOPS) and not source.enclosing(loop, *_DEFERRED))
        _require(block is loop or (isinstance(block, ast.If) and source.parent[block] is loop))
        _require(self._backward in loop.body and self._step in block.body)  # type: ignore[attr-defined]
        _require(self._backward.lineno < self._step.lineno and not self._backward.value.keywords)
        _require(not self._backward.value.args and not self._step.value.args + self._step.value.keywords)
        # Any other `step` must be a scheduler's, which is given no gradients.
        _require(all(call in steps or self._is_scheduler(receiver(call)) for call in source.calls_of("step")))
        clears = [source.enclosing(call, ast.stmt) for call in source.calls_of("zero_grad")]
        clears = [each for each in clears if source.parent[each] is block]
        _require(any(not self._backward.lineno < each.lineno < self._step.lineno for each in clears))
        jumps = (*source.all(ast.Continue, loop), *source.all(ast.Break, loop))
        _require(not any(self._backward.lineno < each.lineno < self._step.lineno for each in jumps))
        if clips := source.calls_of(*_CLIPPERS):
            self._clip = self._only_statement(clips)
            _require(source.parent[self._clip] is block and clips[0].args)
            _require(self._backward.lineno < self._clip.lineno < self._step.lineno)
            _require(self._steps_all_of(optimizer, ast.unparse(clips[0].args[0])))

    def _only_statement(self, calls: list[ast.Call]) -> Any:
        _require(len(calls) == 1)
        statement = self._source.parent[calls[0]]
        _require(isinstance(statement, ast.Expr | ast.Assign) and self._source.stands_alone(statement))
        return statement

    def _maker_of(self, name: str) -> str:
        """The name of the class of a variable."""
        return last_name(self._made[name].func) if name in self._made else type(self._live.get(name)).__name__

    def _is_optimizer(self, name: str) -> bool:
        return self._maker_of(name) in OPTIMIZERS or isinstance(self._live.get(name), torch.optim.Optimizer)

    def _is_scheduler(self, name: str) -> bool:
        return bool(re.search(r"LR|[sS]chedule|Restarts", self._maker_of(name)))

    def _is_loss(self, call: ast.AST) -> bool:
        function = getattr(call, "func", call)
        return any(map(_LOSSES.fullmatch, (last_name(function), self._maker_of(ast.unparse(function)))))

    def _steps_all_of(self, optimizer: str, weights: str) -> bool:
        """A GradScaler unscales only the gradients of an optimizer's own weights."""
        if optimizer in self._made:
            return [ast.unparse(each) for each in self._made[optimizer].args[:1]] == [weights]
        model = self._live.get(weights.removesuffix(".parameters()"))
        stepped = set(weights_of(self._live[optimizer]))
        return isinstance(model, nn.Module) and {w for w in model.parameters() if w.requires_grad} <= stepped

    def rewrite(self, additions: Additions, plan: Plan, wrapper: str | None) -> None:
        """`wrapper` names the function that a model goes through before each call."""
        additions.imports.add("torch")
        for call in self._calls:
            if wrapper:
                self._source.surround(call.func, f"{wrapper}(", ")")
            if plan.autocast and plan.request.outputs == "fp32":
                self._return_fp32(call, additions)
        if self._step:
            self._rewrite_step(additions, plan)
        if plan.device == "xla":
            additions.imports.add("torch_xla")
            self._mark_xla_steps()
        if plan.autocast:
            self._open_autocast(f'with torch.autocast("{plan.device}", dtype=torch.{plan.dtype}):')

    def _return_fp32(self, call: ast.Call, additions: Additions) -> None:
        """`.float()` reads best, but is right only for one tensor of at most 32 bits."""
        source, user = self._source, self._source.parent[call]
        output = ast.unparse(user.targets[0] if isinstance(user, ast.Assign) else call)
        scored = {
            ast.unparse(each.args[0]) for each in source.all(ast.Call) if each.args and self._is_loss(each)
        }
        model = self._live.get(ast.unparse(call.func), nn.Module())
        is_wide = any(weight.element_size() > 4 for weight in model.parameters())
        if output in scored and not is_wide and not re.search(r"double|float64|complex", source.text):
            source.surround(call, "", ".float()")
        else:
            source.surround(call, f"{additions.define(TO_FP32)}(", ")")

    def _rewrite_step(self, additions: Additions, plan: Plan) -> None:
        source, backward, is_scaled = self._source, self._backward, plan.loss_scale != "off"
        scaler, optimizer = additions.name("scaler"), receiver(self._step.value)
        if plan.autocast and backward in self._forwards:  # the backward pass must not run under autocast
            loss = additions.name("loss")
            source.surround(backward, f"{loss} = ", "")
            source.cut_method_call(backward.value)
            self._add_below(
                backward, f"{scaler}.scale({loss}).backward()" if is_scaled else f"{loss}.backward()"
            )
        elif is_scaled:
            source.surround(backward.value.func.value, f"{scaler}.scale(", ")")
        if not is_scaled:
            return
        fixed = "" if plan.loss_scale == "dynamic" else repr(plan.loss_scale)
        if not fixed:
            additions.notes.append(
                "GradScaler starts at 65536 and skips steps until its scale fits, while the magic calibrates its "
                "scale; torch may then warn once about a scheduler's order. Add --loss-scale N for equal weights."
            )
        start = f", init_scale={fixed}" if fixed else ""
        additions.setup.append(f'{scaler} = torch.amp.GradScaler("{plan.device}"{start})')
        if self._clip:
            source.insert_at_line(
                self._clip.lineno, f"{source.indent_of(self._clip)}{scaler}.unscale_({optimizer})\n"
            )
        source.replace(self._step.value, f"{scaler}.step({optimizer})")
        self._add_below(self._step, f"{scaler}.update({fixed})")

    def _add_below(self, statement: Any, line: str) -> None:
        self._source.insert_at_line(statement.end_lineno + 1, f"{self._source.indent_of(statement)}{line}\n")

    def _mark_xla_steps(self) -> None:
        """Without a mark, XLA's graph grows with every iteration, and is compiled anew at each read."""
        loops = {self._source.enclosing(statement, *_LOOPS) for statement in self._forwards} - {None}
        for loop in sorted(loops, key=lambda loop: -loop.lineno):
            self._add_below(loop.body[-1], "torch_xla.sync()")

    def _open_autocast(self, opening: str) -> None:
        source = self._source
        for statement in self._forwards:
            indent = source.indent_of(statement)
            source.insert_at_line(statement.lineno, f"{indent}{opening}\n")
            for number in range(statement.lineno, statement.end_lineno + 1):
                source.insert_at_line(number, "\t" if "\t" in indent else "    ")


def _has_weights(value: object) -> bool:
    return issubclass(type(value), nn.Module) and next(value.parameters(), None) is not None  # type: ignore[attr-defined]
