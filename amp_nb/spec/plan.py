"""The rules that turn a request and a runtime into what will run."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from amp_nb.spec.advice import may_name, native_16_bits
from amp_nb.spec.errors import AmpError
from amp_nb.spec.findings import Finding
from amp_nb.spec.policy import FP8_OVER_FP16, POLICIES, Policy
from amp_nb.spec.request import Request, flag_for
from amp_nb.spec.runtime import FP8_CAPABILITY, Runtime

TPU_DEVICES = ("xla", "tpu")
FP8_PREVIEW_DEVICES = ("cpu", "cuda")  # torch has float8 tensors on these


@dataclass(frozen=True)
class Plan:
    request: Request
    runtime: Runtime
    precision: str  # canonical and concrete: never auto or 16
    reason: str  # why this precision, when the request left it open; otherwise empty
    loss_scale: str | float  # dynamic, off or a fixed scale
    findings: tuple[Finding, ...] = ()

    @cached_property
    def policy(self) -> Policy:
        return policy_for(self.precision, self.runtime)

    @cached_property
    def device(self) -> str:
        return self.runtime.device

    @cached_property
    def dtype(self) -> str:
        """torch's name for the dtype that matrix products run in."""
        return self.policy.dtype

    @cached_property
    def autocast(self) -> bool:
        return self.policy.autocast

    @cached_property
    def casts_weights(self) -> bool:
        return self.policy.converts_weights

    @cached_property
    def emulate(self) -> bool:
        return self.request.emulate and self.autocast


def policy_for(precision: str, runtime: Runtime) -> Policy:
    return FP8_OVER_FP16 if precision == "fp8" and native_16_bits(runtime) == "fp16" else POLICIES[precision]


def fp8_is_ready(runtime: Runtime) -> bool:
    """Whether fp8 would run on its own hardware, with nothing more to install."""
    return runtime.support("fp8") == "native" and "torchao" in runtime.versions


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


def make_plan(request: Request, runtime: Runtime) -> Plan:
    """Decide what runs. Raises AmpError for what cannot run."""
    precision, reason, findings = _resolve_precision(request, runtime)
    findings += _check_hardware(precision, request, runtime)
    _check_combination(precision, request, runtime)
    policy = policy_for(precision, runtime)
    findings += [Finding("option-unused", why, "note") for why in _unused_options(policy, request, runtime)]
    loss_scale = request.loss_scale if policy.scales_loss else "off"
    return Plan(request, runtime, precision, reason, loss_scale, tuple(findings))


def _unused_options(policy: Policy, request: Request, runtime: Runtime) -> Iterator[str]:
    if not policy.scales_loss and isinstance(request.loss_scale, float):
        yield f"--loss-scale has no effect, because {policy.name} does not scale the loss. Leave it out."
    if request.emulate and not policy.autocast:
        yield f"--emulate has no effect in {policy.name}, as it previews only 16 and 8 bits. Leave it out."
    for option in ("compile", "channels_last") if runtime.device == "xla" else ():
        if getattr(request, option):
            yield f"{flag_for(option)} has no effect: XLA compiles each step and picks layouts. Leave it out."
    for option in ("tf32", "cudnn_benchmark"):
        if getattr(request, option) and not _suits(option, runtime):
            needs = "a CUDA GPU" + (" of capability 8.0 or more" if option == "tf32" else "")
            yield f"{flag_for(option)} has no effect without {needs}. Leave it out."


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
        meant = "fp16" if runtime.device in ("cuda", "mps", "xpu") else "bf16"
        return meant, f"16 means {meant} on {runtime.device}", []
    if asked == "fp16" and runtime.device in TPU_DEVICES:
        message = "A TPU has no fp16 arithmetic, so this runs in bf16, with no loss scaling. Write auto."
        return "bf16", "a TPU has no fp16", [Finding("fp16-became-bf16", message)]
    return asked, "", []


def _check_hardware(precision: str, request: Request, runtime: Runtime) -> list[Finding]:
    base = POLICIES[precision].arithmetic
    support = runtime.support(base)
    previews_fp8 = base == "fp8" and runtime.device in FP8_PREVIEW_DEVICES
    if support == "unavailable" and not (previews_fp8 and request.emulate):
        raise AmpError(_cannot_run(precision, runtime))
    if request.emulate and POLICIES[precision].autocast:
        message = (
            f"{base} is emulated: fp32 kernels with {base} rounding, so the results preview {base} and the "
            "step time does not. Leave out --emulate on hardware that has it."
        )
        return [Finding("emulated", message, "note")]
    if support == "emulated" and runtime.device not in TPU_DEVICES:
        message = (
            f"{runtime.device_name} only emulates {base}, which can be many times slower than fp32. "
            f"Use auto for speed, or add --emulate to preview {base} at close to fp32's speed."
        )
        return [Finding("slow-hardware", message)]
    return []


def _cannot_run(precision: str, runtime: Runtime) -> str:
    offered = ", ".join(["auto", *(name for name in POLICIES if may_name(runtime, name))])
    slow = f" It also runs {' and '.join(runtime.emulated)}, by emulation." if runtime.emulated else ""
    cause = preview = ""
    if precision == "fp8":
        cause = ", which needs an NVIDIA GPU of capability {}.{} or more, such as an L4".format(
            *FP8_CAPABILITY
        )
        options = "--emulate" if runtime.device in FP8_PREVIEW_DEVICES else "--emulate --device cpu"
        preview = f" To preview its results, add {options} to the %%amp line."
    return f"{runtime.device_name} cannot run {precision}{cause}. Choose from {offered}.{slow}{preview}"


def _check_combination(precision: str, request: Request, runtime: Runtime) -> None:
    if precision == "fp16-true" and isinstance(request.loss_scale, float):
        raise AmpError(
            "fp16-true keeps gradients in fp16, where they cannot be unscaled. "
            "--loss-scale is valid with fp16 and fp16-master."
        )
    if request.emulate and runtime.device in TPU_DEVICES:
        raise AmpError("--emulate previews a TPU on other hardware. Leave it out, or add --device cpu.")
    if request.strategy != "ddp" and request.nproc == 1:
        raise AmpError(f"--strategy {request.strategy} needs several processes. Add --nproc N.")
