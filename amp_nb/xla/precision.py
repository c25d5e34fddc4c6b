"""What XLA really computes in, where a tensor's dtype does not say: matrix products, and the bf16 flags."""

from dataclasses import replace
from typing import Any

from amp_nb.backends.xla import torch_xla_api
from amp_nb.backends.xla.backend import describe
from amp_nb.core.context import Context, Part

TPU_PRODUCTS = {"default": "one bf16 pass", "high": "three bf16 passes", "highest": "six bf16 passes"}
REAL_DTYPES: dict[str | None, dict[str | None, str]] = {
    "XLA_USE_BF16": {"float32": "bfloat16", "float64": "bfloat16"},
    "XLA_DOWNCAST_BF16": {"float32": "bfloat16", "float64": "float32"},
}


class Precision(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._device_name = describe().device_name  # the plan's was a forecast, made before --env
        self._flag: str | None = None
        self._has_read_flags = False
        run.events.forward.listen(self._read_flags)
        run.events.backward.listen(self._read_flags)

    def _read_flags(self, *_: object) -> None:
        """Call it only after the cell's first tensor: until then a library may still set a flag."""
        run = self.run
        run.events.forward.discard(self._read_flags)
        run.events.backward.discard(self._read_flags)
        with run.working():
            self._flag, self._has_read_flags = torch_xla_api.bf16_flag(), True

    def restore(self) -> None:
        if not self._has_read_flags and any(device == "xla" for device, _ in self.run.observed):
            self._read_flags()

    def conclude(self, error: BaseException | None) -> None:
        run, level = self.run, torch_xla_api.matmul_precision()
        self.restore()
        on_tpu = torch_xla_api.hardware() == "TPU"
        facts = {"matmul precision": f"{level}: a TPU multiplies fp32 in {TPU_PRODUCTS.get(level, level)}"}
        if torch_xla_api.hardware() == "CPU":
            facts["XLA:CPU"] = "stands in for a TPU, with true fp32 products and step times of its own"
        run.facts.update(facts)
        if self._flag:
            run.findings.warn(
                "xla-bf16-flag",
                f"{self._flag} is in effect until the kernel ends: float32 tensors hold bf16, weights and "
                "optimizer state too, so small updates are lost. Their .dtype still says float32, and this "
                "report says what ran. For mixed precision, restart the kernel without the flag.",
            )
        elif on_tpu and level == "default" and run.plan.precision == "fp32":
            run.findings.note(
                "tpu-fp32-products",
                "A TPU rounds the inputs of fp32 matrix products to bf16. For a true fp32 baseline, call "
                "torch_xla.backends.set_mat_mul_precision('highest') before the first step of a new kernel.",
            )

    def revise(self, fields: dict[str, Any]) -> None:
        if fields.get("device") != "xla":
            return
        fields["device_name"] = self._device_name
        real = REAL_DTYPES.get(self._flag)
        if real is None:
            return
        if fields["precision"] == "fp32":
            fields["precision"] = "bf16"
        fields["modules"] = tuple(
            replace(
                module,
                dtype=real.get(module.dtype, module.dtype),
                input_dtype=real.get(module.input_dtype, module.input_dtype),
                param_dtype=real.get(module.param_dtype, module.param_dtype),
            )
            for module in fields.get("modules", ())
        )
        fields["ops"] = tuple(
            replace(
                op,
                dtype=real.get(op.dtype, op.dtype),
                inputs=tuple(dict.fromkeys(real.get(each, each) for each in op.inputs)),
                action="left alone",
            )
            for op in fields.get("ops", ())
            if op.action != "cast"
        )
        if totals := fields.get("op_totals"):
            fields["op_totals"] = replace(totals, flops_16bit=totals.flops, casts=0, saved_bytes=None)
