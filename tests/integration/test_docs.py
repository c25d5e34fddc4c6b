import re

from amp_nb.spec.request import CHECKS, SPELLINGS, flag_for
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def links(page):
    return [target for target in re.findall(r"\]\(([^)#]*)[^)]*\)", page.read_text()) if target]


def test_every_link_leads_somewhere():
    broken = [
        (page.name, link) for page in PAGES for link in links(page) if not (page.parent / link).exists()
    ]
    assert broken == []


def test_the_readme_links_every_page_and_notebook():
    shipped = {str(each.relative_to(ROOT)) for each in [*PAGES[1:], *(ROOT / "notebooks").glob("*.ipynb")]}
    assert shipped - set(links(PAGES[0])) == set()


def test_usage_names_every_option_and_precision():
    text = (ROOT / "docs/usage.md").read_text()
    names = [*map(flag_for, CHECKS), *SPELLINGS]
    assert [name for name in names if name not in text] == []


def test_the_architecture_page_names_every_part():
    text = (ROOT / "docs/architecture.md").read_text()
    parts = [each.name for each in (ROOT / "amp_nb").iterdir() if not each.name.startswith(("_", "py."))]
    assert [name for name in parts if name not in text] == []
