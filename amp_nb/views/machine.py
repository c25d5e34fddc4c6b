"""The runtime: what it is, what it runs natively, and what auto picks on it."""

from collections.abc import Mapping

from amp_nb.spec.plan import choose_auto
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime
from amp_nb.views.blocks import View, card, code, dtype_badge, heading, join, muted, pairs, paragraph, strong

PLAIN_PRECISIONS = ("fp32", "bf16", "fp16", "fp8", "fp64")


def info(runtime: Runtime, default: Request, flags: Mapping[str, str], every_cell: bool = False) -> View:
    """What `%amp info` shows."""
    support = [join(dtype_badge(name), runtime.support(name)) for name in PLAIN_PRECISIONS]
    picked, reason = choose_auto(runtime)
    idle = runtime.accelerator if runtime.accelerator != runtime.device else None
    rows: list[tuple[str, View | str]] = [
        ("host", runtime.host),
        ("device", _device(runtime)),
        ("also present", idle or ""),
        ("dtypes", join(*support, by=", ")),
        ("auto picks", join(dtype_badge(picked), reason, by=": ")),
        ("default", code(f"%%amp {default.arguments()}")),
        ("applies to", "every cell that runs a model (%amp on)" if every_cell else "cells with %%amp"),
        ("versions", ", ".join(f"{name} {version}" for name, version in runtime.versions.items())),
        *(("" if i else "flags", code(f"{name}={value}")) for i, (name, value) in enumerate(flags.items())),
    ]
    return card(heading("Runtime"), pairs(rows))


def runtime_line(runtime: Runtime) -> View:
    """The runtime in one line, for the top of the panel."""
    torch = f"torch {runtime.versions['torch']}" if "torch" in runtime.versions else ""
    return paragraph(join(_device(runtime), muted(runtime.host), muted(torch), by=" · "))


def _device(runtime: Runtime) -> View:
    index = "" if runtime.device_index is None else f":{runtime.device_index}"
    about = join(
        runtime.device_name if runtime.device_name.lower() != runtime.device else "",
        "capability {}.{}".format(*runtime.capability) if runtime.capability else "",
        f"{runtime.device_count} devices" if runtime.device_count > 1 else "",
        by=", ",
    )
    return join(strong(runtime.device + index), f"({about.text})" if about else "")
