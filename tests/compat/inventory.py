"""Makes the two lists in docs/compatibility.md. After a change, run `python -m tests.compat.inventory`."""

import ast
import importlib
import re
import sys
from collections import defaultdict
from pathlib import Path
from unittest.mock import MagicMock

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs" / "compatibility.md"
XLA_API = "amp_nb/backends/xla/torch_xla_api.py"


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def touched():
    from amp_nb.compat.patches import REGISTRY, Patch

    sys.modules["torch_xla"] = None
    sys.modules[module_name(ROOT / XLA_API)] = MagicMock()  # it would import torch_xla
    for path in sorted((ROOT / "amp_nb").rglob("*.py")):
        if re.search(r"\b(Patch|Setting)\(", path.read_text("utf-8")):
            importlib.import_module(module_name(path))
    rows = defaultdict(set)
    for each in REGISTRY:
        file = each.module.removeprefix("amp_nb.").replace(".", "/")
        rows[file].add(f"`{each.label}`" if isinstance(each, Patch) else each.label)
    lines = [f"| `{file}.py` | {'; '.join(sorted(rows[file]))} |" for file in sorted(rows)]
    return ["| Declared in | What it replaces or sets |", "|---|---|", *lines]


def listed(names):
    """Names with the same parent share it."""
    children = defaultdict(list)
    for name in names:
        parent, _, child = name.rpartition(".")
        children[parent].append(f"`{child}`")
    return "<br>".join(f"`{parent}`: {', '.join(each)}" for parent, each in sorted(children.items()))


def xla_names():
    assignments = (
        each for each in ast.parse((ROOT / XLA_API).read_text("utf-8")).body if isinstance(each, ast.Assign)
    )
    return next(
        ast.literal_eval(each.value)
        for each in assignments
        if ast.unparse(each.targets[0]) == "PRIVATE_NAMES"
    )


def private_names():
    from amp_nb.compat.features import declared

    lines = [
        f"| {feature.title} | {feature.without_it or 'The cell is refused'} | {listed(names)} |"
        for feature, names in declared().items()
    ]
    xla = f"| XLA | Not checked: each torch_xla release is tied to one of torch | {listed(xla_names())} |"
    return ["| Needed for | If one has moved | Names |", "|---|---|---|", *lines, xla]


def page():
    text = PAGE.read_text("utf-8")
    for make in touched, private_names:
        start, end = f"<!-- {make.__name__} -->\n", f"<!-- /{make.__name__} -->"
        table = "\n".join(make())
        text = f"{text[: text.index(start)]}{start}{table}\n{text[text.index(end) :]}"
    return text


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(page(), "utf-8")
    elif page() != PAGE.read_text("utf-8"):
        sys.exit("docs/compatibility.md is out of date. Run: python -m tests.compat.inventory")
