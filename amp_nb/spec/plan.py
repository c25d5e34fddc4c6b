"""The rules that turn a request and a runtime into what will run."""

from dataclasses import dataclass

from amp_nb.spec.errors import AmpError
from amp_nb.spec.findings import Finding
from amp_nb.spec.policy import POLICIES, Policy
from amp_nb.spec.request import Request, flag_for
from amp_nb.spec.runtime import Runtime

TPU_DEVICES = ("xla", "tpu")


@dataclass(frozen=True)
class Plan:
    request: Request
    runtime: Runtime
    precision: str  # canonical and concrete: never auto or 16
    reason: str  # why this precision, when the request left it open; otherwise empty
    loss_scale: str | float  # dynamic, off or a fixed scale
    findings: tuple[Finding, ...] = ()

    @property
    def policy(self) -> Policy:
        return POLICIES[self.precision]

    @property
    def device(self) -> str:
        return self.runtime.device

    @property
    def dtype(self) -> str:
        """torch's name for the dtype that matrix products run in."""
        return self.policy.dtype

    @property
    def autocast(self) -> bool:
        return self.policy.autocast

    @property
    def casts_weights(self) -> bool:
        return self.policy.converts_weights

    @property
    def emulate(self) -> bool:
        return self.request.emulate and self.autocast


def choose_auto(runtime: Runtime) -> tuple[str, str]:
    """The precision that `auto` means here, and why."""
    name = runtime.device_name
    if runtime.device in TPU_DEVICES:
        return "bf16", "bf16 is the 16-bit type of a TPU and needs no loss scaling"
    if runtime.device == "mps":
        return "fp32", "16 bits are not reliably faster on MPS"
    if "bf16" in runtime.native:
        return "bf16", f"{name} has bf16 arithmetic, which needs no loss scaling"
    if runtime.device == "cuda" and "fp16" in runtime.native:
        return "fp16", f"{name} has Tensor Cores for fp16 but not for bf16"
    if runtime.device == "cpu":
        return "fp32", "this CPU has no bf16 instructions, so 16 bits would be slower"
    return "fp32", f"{name} has no fast 16-bit matrix units"


def valid_precisions(runtime: Runtime) -> list[str]:
    return [name for name, policy in POLICIES.items() if runtime.support(policy.compute) != "unavailable"]


def make_plan(request: Request, runtime: Runtime) -> Plan:
    """Decide what runs. Raises AmpError for what cannot run."""
    precision, reason, findings = _resolve_precision(request, runtime)
    findings += _check_hardware(precision, request, runtime)
    _check_combination(precision, request, runtime)
    policy = POLICIES[precision]
    scaled = policy.scales_loss
    if not scaled and isinstance(request.loss_scale, float):
        message = f"--loss-scale has no effect, because {precision} does not scale the loss. Leave it out."
        findings.append(Finding("option-unused", message, "note"))
    if request.emulate and not policy.autocast:
        message = f"--emulate has no effect in {precision}. Ask for bf16 or fp16 to preview it."
        findings.append(Finding("option-unused", message, "note"))
    for option in ("compile", "channels_last") if runtime.device == "xla" else ():
        if getattr(request, option):
            message = (
                f"{flag_for(option)} has no effect: XLA compiles each step and picks layouts. Leave it out."
            )
            findings.append(Finding("option-unused", message, "note"))
    for option in ("tf32", "cudnn_benchmark"):
        if getattr(request, option) and not _suits(option, runtime):
            needs = "a CUDA GPU" + (" of capability 8.0 or more" if option == "tf32" else "")
            message = f"{flag_for(option)} has no effect without {needs}. Leave it out."
            findings.append(Finding("option-unused", message, "note"))
    return Plan(request, runtime, precision, reason, request.loss_scale if scaled else "off", tuple(findings))


def _suits(option: str, runtime: Runtime) -> bool:
    return runtime.device == "cuda" and (option != "tf32" or (runtime.capability or (0, 0)) >= (8, 0))


def speed_options(runtime: Runtime) -> list[str]:
    """The speed settings that can have an effect on this runtime."""
    options = [option for option in ("tf32", "cudnn_benchmark") if _suits(option, runtime)]
    return options + (["channels_last", "fused"] if runtime.device not in TPU_DEVICES else [])


def _resolve_precision(request: Request, runtime: Runtime) -> tuple[str, str, list[Finding]]:
    asked = request.precision
    if asked == "auto":
        return *choose_auto(runtime), []
    if asked == "16":
        if runtime.device in ("cuda", "mps", "xpu"):
            return "fp16", f"16 means fp16 on {runtime.device}", []
        where = "a TPU" if runtime.device in TPU_DEVICES else runtime.device.upper()
        message = f"16 means bf16 on {where}. Write bf16 to say so yourself."
        return "bf16", f"16 means bf16 on {where}", [Finding("16-means-bf16", message, "note")]
    if asked == "fp16" and runtime.device in TPU_DEVICES:
        message = "A TPU has no fp16 arithmetic, so this runs in bf16, with no loss scaling. Write bf16."
        return "bf16", "a TPU has no fp16", [Finding("fp16-became-bf16", message)]
    return asked, "", []


def _check_hardware(precision: str, request: Request, runtime: Runtime) -> list[Finding]:
    base = POLICIES[precision].compute
    support = runtime.support(base)
    if support == "unavailable":
        valid = ", ".join(["auto", *valid_precisions(runtime)])
        raise AmpError(f"{runtime.device_name} cannot run {precision}. Choose from {valid}.")
    if request.emulate and base in ("bf16", "fp16"):
        message = (
            f"{base} is emulated: fp32 kernels with {base} rounding, so the results preview {base} and the "
            "step time does not. Leave out --emulate on hardware that has it."
        )
        return [Finding("emulated", message, "note")]
    if support == "emulated" and runtime.device not in TPU_DEVICES:
        cure = "Use auto for speed"
        if precision == base:
            cure += f", or add --emulate to preview {base} at close to fp32's speed"
        message = (
            f"{runtime.device_name} only emulates {base}, which can be many times slower than fp32. {cure}."
        )
        return [Finding("slow-hardware", message)]
    return []


def _check_combination(precision: str, request: Request, runtime: Runtime) -> None:
    if precision == "fp16-true" and isinstance(request.loss_scale, float):
        raise AmpError(
            "fp16-true keeps gradients in fp16, where they cannot be unscaled. "
            "--loss-scale is valid with fp16 and fp16-master."
        )
    if request.emulate and POLICIES[precision].autocast and POLICIES[precision].converts_weights:
        raise AmpError(
            f"--emulate needs fp32 weights, which {precision} has not. It is valid with bf16 and fp16."
        )
    if request.emulate and runtime.device in TPU_DEVICES:
        raise AmpError("--emulate previews a TPU on other hardware. Leave it out, or add --device cpu.")
    if request.strategy != "ddp" and request.nproc == 1:
        raise AmpError(f"--strategy {request.strategy} needs several processes. Add --nproc N.")
