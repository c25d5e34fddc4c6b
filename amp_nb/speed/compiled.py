"""--compile: each model runs through torch.compile, which leaves nothing on the model itself."""

from typing import Any

from torch import nn

from amp_nb.compat.compiler import CompileError, compiled_apart, graphs_compiled, is_compiled
from amp_nb.compat.features import Feature
from amp_nb.core.context import Context, Part, Proceed
from amp_nb.precision.fp32_modules import Fp32Modules

MAX_MODELS = 32


class Compiled(Part):
    needs = (Feature.COMPILE,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._models: dict[int, tuple[nn.Module, Any]] = {}  # with the compiled form; None if there is none
        self._used = False
        run.around_outermost.add(self._call, innermost=True)

    def _call(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Proceed
    ) -> Any:
        model = self.run.models.by_id.get(id(module))
        # Compiled code hides its modules, so a call that something wants to see runs eagerly.
        if model is None or not model.has_weights or self.run.around_every_module.call or self.run.own_work:
            return proceed(module, args, kwargs)
        fp32 = self.run.shared(Fp32Modules)
        if fp32.has_choices or module in fp32.uncompiled:
            return proceed(module, args, kwargs)
        if id(module) not in self._models and len(self._models) < MAX_MODELS:
            self._models[id(module)] = module, None if is_compiled(module) else compiled_apart(module)
        _, compiled = self._models.get(id(module), (None, None))
        self._used = True
        if compiled is None:
            return proceed(module, args, kwargs)
        graphs = graphs_compiled()
        try:
            output = compiled(*args, **kwargs)
        except CompileError as error:
            self._models[id(module)] = module, None
            cause = str(error).strip().partition("\n")[0][:160]
            self.run.findings.warn(
                "compile-failed",
                f"torch.compile failed on {type(module).__name__} ({cause}), so it runs uncompiled. "
                "Leave out --compile.",
            )
        else:
            if self.run.plan.autocast and self.run.plan.request.heal:
                fp32.protected.note_compiled(type(module).__name__)
            if graphs_compiled() != graphs:
                self.run.events.disturbed()
            return output
        return proceed(module, args, kwargs)

    def conclude(self, error: BaseException | None) -> None:
        self._models.clear()
        self.run.findings.withdraw("compile-unused")
        if not self._used and error is None:
            self.run.findings.note(
                "compile-unused",
                "Nothing was compiled: --compile starts at a model's second call, and does not combine with "
                "debug, --recompute, modules kept in fp32 or converted weights. Leave it out.",
            )
