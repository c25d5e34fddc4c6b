"""The modules that amp_nb took out of 16 bits: those that the rule protects, and those that needed a cure."""

import re
from collections import Counter
from collections.abc import Iterable

from amp_nb.spec.report import FOR_SIBLINGS, Cure, ModuleRecord, Report
from amp_nb.views import units

MAX_LINES, MAX_NAMES, MAX_OPTIONS = 4, 2, 6
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_WRAPPERS = re.compile(r"^base_model\.(model\.)+(?=\w+\.)")  # PEFT's, around the model
_FAULTS = {"precision-lost", "overflow", "non-finite", "many-skipped-steps", "out-of-memory"}


def have_held(report: Report) -> bool:
    """Whether a view may say "cured": not of a run that failed, or that is still warned of its values."""
    is_warned = any(each.code in _FAULTS for each in report.warnings)
    return report.status != "error" and report.check.status != "failed" and not is_warned


def check_line(report: Report) -> str:
    message = report.check.message
    if report.check.status == "cured" and not have_held(report):
        return f"check after the changes below{message.removeprefix('cured')}"
    return message if not message or message.startswith("not checked") else f"check {message}"


def records_by_name(report: Report) -> dict[str, ModuleRecord]:
    """A name may be led by its model's variable or not, as the run may have met a second model since."""
    records = {}
    for each in report.modules:
        path = each.name.removeprefix(f"{each.model}.") if each.name.count(".") == each.depth else each.name
        records[path] = records[f"{each.model}.{path}".rstrip(".")] = each
    return records | {each.name: each for each in report.modules}


def _names(report: Report, modules: Iterable[str]) -> str:
    """Numbered siblings fold into `layers.*`. A path that ends in a number says little, so it gets its type."""
    records, groups = records_by_name(report), dict[str, list[str]]()
    for module in dict.fromkeys(modules):
        groups.setdefault(_NUMBER.sub("*", module), []).append(module)
    peers = Counter((_NUMBER.sub("*", name), each.type) for name, each in records.items())
    names = []
    for folded, members in list(groups.items())[:MAX_NAMES]:
        name, record = folded if len(members) > 1 else members[0], records.get(members[0])
        kinds = {records[each].type for each in members if each in records}
        notes = sorted(kinds)[:2] if folded.endswith("*") else []
        if 1 < len(members) < (total := sum(peers[folded, kind] for kind in kinds)):
            notes.append(f"{len(members)} of {total}")
        if folded.startswith("*"):
            name = f"{record.model if record else 'model'}.{name}"
        names.append(
            units.shorten_path(_WRAPPERS.sub("", name), 64) + (f" ({', '.join(notes)})" if notes else "")
        )
    return ", ".join(names) + (f" and {len(groups) - MAX_NAMES} more" if len(groups) > MAX_NAMES else "")


def change_of(cures: list[Cure]) -> str:
    """Such as "in fp32 from step 3"."""
    change, steps = cures[0].change, sorted({each.step for each in cures})
    when = f"step {steps[0]:,}" if len(steps) == 1 else f"steps {steps[0]:,}–{steps[-1]:,}"
    return f"{'in fp32' if change == 'runs in fp32' else change} from {when}"


def change_lines(report: Report, most: int) -> list[str]:
    """One for each kind of layer and cure, with the reason of the first."""
    siblings: dict[tuple[str, str], list[Cure]] = {}
    for cure in report.cures:
        siblings.setdefault((_NUMBER.sub("*", cure.module), cure.change), []).append(cure)
    modules: dict[str, list[str]] = {}
    for cures in siblings.values():
        reason = min((each.reason for each in cures), key=lambda each: each.startswith(FOR_SIBLINGS))
        what = change_of(cures) + (f": {reason}" if reason else "")
        modules.setdefault(what, []).extend(each.module for each in cures)
    lines = [
        f"{_names(report, names)}{' ' if re.match('(in|runs|scales) ', what) else ', '}{what}"
        for what, names in list(modules.items())[:most]
    ]
    if len(modules) > most:
        lines.append(f"and {len(modules) - most} more, which %amp dtypes shows")
    return lines


def pinning_options(report: Report) -> list[str]:
    return list(dict.fromkeys(x for cure in report.cures for x in re.split(" (?=--)", cure.option) if x))


def cure_lines(report: Report) -> list[str]:
    lines, options = change_lines(report, MAX_LINES), pinning_options(report)
    if 0 < len(options) <= MAX_OPTIONS and have_held(report):
        lines.append(f"To pin {'it' if len(lines) == 1 else 'them'}, add {' '.join(options)}")
    return lines


def protected_line(report: Report) -> str:
    if not report.protected:
        return ""
    reasons = dict.fromkeys(reason for each in report.protected for reason in each.reason.split(", "))
    names = _names(report, (each.module for each in report.protected))
    if len(names) > 70:
        names = units.counted(len(report.protected), "module")
    return f"fp32 kept in {names}, for {', '.join(list(reasons)[:2])}{', …' * (len(reasons) > 2)}"
