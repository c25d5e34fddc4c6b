import re
from dataclasses import fields

import pytest

import amp_nb
from amp_nb.spec.options import _VERB_OPTIONS, CELL_VERBS, LINE_VERBS
from amp_nb.spec.request import CHECKS, PRECISIONS, flag_for
from tests.support import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
USAGE_NAMES = {
    "magic": [*(f"%%amp {verb}" for verb in CELL_VERBS), *(f"%amp {verb}" for verb in (*LINE_VERBS, "on"))],
    "precision": list(PRECISIONS),
    "option": [flag_for(option) for option in (*CHECKS, *_VERB_OPTIONS)],
    "python-name": amp_nb.__all__,
    "report-key": [field.name for kind in (amp_nb.Report, amp_nb.Comparison) for field in fields(kind)],
}


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def links(page):
    """The file and the anchor of each link within the repository."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.name} -> {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_every_page_and_notebook():
    shipped = {*PAGES[1:], *(ROOT / "notebooks").glob("*.ipynb")}
    assert shipped - {file for file, _ in links(README)} == set()


def test_the_readme_names_every_extra():
    table = (ROOT / "pyproject.toml").read_text("utf-8").split("[project.optional-dependencies]")[1]
    extras = re.findall(r"(?m)^([\w-]+) = ", table.split("\n[")[0])
    assert extras
    assert [extra for extra in extras if f"`{extra}`" not in prose(README)] == []


@pytest.mark.parametrize("kind", USAGE_NAMES)
def test_usage_names_every(kind):
    text = prose(ROOT / "docs/usage.md").lower()
    missing = [name for name in USAGE_NAMES[kind] if not re.search(rf"`{name.lower()}[` (=]", text)]
    assert missing == []


def test_the_architecture_page_names_every_part():
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    parts = [each.name for each in (ROOT / "amp_nb").iterdir() if not each.name.startswith(("_", "py."))]
    assert [name for name in parts if name not in text] == []
