"""`python -m tests.compat.inventory` lists what a run touches in docs/architecture.md.

With --check it only compares, and with --names it prints the private names that each feature needs.
"""

import importlib
import re
import sys
from collections import defaultdict
from pathlib import Path
from unittest.mock import MagicMock

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs" / "architecture.md"
XLA_API = "amp_nb/backends/xla/torch_xla_api.py"


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def touched():
    from amp_nb.compat.patches import REGISTRY
    from tests.support.settings import SETTINGS

    sys.modules["torch_xla"] = None
    sys.modules[module_name(ROOT / XLA_API)] = MagicMock()  # it would import torch_xla
    for path in sorted((ROOT / "amp_nb").rglob("*.py")):
        if re.search(r"\b(Patch|instead_of|before)\(", path.read_text("utf-8")):
            importlib.import_module(module_name(path))
    replaced = defaultdict(set)
    for each in REGISTRY:
        owner, _, name = each.label.rpartition(".")
        replaced[owner].add(f"`{name.removesuffix('_impl')}`")  # which some releases add
    functions = [f"- `{owner}`: {', '.join(sorted(names))}" for owner, names in sorted(replaced.items())]
    return "\n".join(["It may replace:", "", *functions, "", f"It may set: {'; '.join(SETTINGS)}."])


def xla_names():
    used = re.findall(r"\b_C((?:\.\w+)+)", (ROOT / XLA_API).read_text("utf-8"))
    return sorted({f"torch_xla._XLAC{name}" for name in used})


def print_private_names():
    from amp_nb.compat.features import declared

    for feature, names in declared().items():
        print(f"{feature.title}. If one has moved: {feature.without_it or 'The cell is refused'}.")
        print(*(f"  {name}" for name in names), sep="\n")
    print("XLA. These are not checked.", *xla_names(), sep="\n  ")


def page():
    text, start, end = PAGE.read_text("utf-8"), "<!-- touched -->\n", "<!-- /touched -->"
    return f"{text[: text.index(start)]}{start}{touched()}\n{text[text.index(end) :]}"


if __name__ == "__main__":
    if "--names" in sys.argv:
        print_private_names()
    elif "--check" not in sys.argv:
        PAGE.write_text(page(), "utf-8")
    elif page() != PAGE.read_text("utf-8"):
        sys.exit("docs/architecture.md is out of date. Run: python -m tests.compat.inventory")
