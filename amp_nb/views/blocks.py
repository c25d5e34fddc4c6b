"""The pieces that every view is built from. Each gives the same content as text and as HTML.

A plain `str` is always escaped, so users' text stays text. Styles are inline, because an untrusted notebook
loses its style sheets, and text takes the page's own colour, so that any theme works. Where styles are
stripped too, the markup alone still reads.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from html import escape

from amp_nb.spec.environment import hidden_in_line
from amp_nb.spec.findings import Finding

RULE = "1px solid rgba(128,128,128,.3)"
MONO = "font-family:ui-monospace,Menlo,Consolas,'Liberation Mono',monospace;font-size:12px"
MUTED = "opacity:.72"
TYPE = (
    "font-family:-apple-system,BlinkMacSystemFont,'Segoe UI',Roboto,Helvetica,Arial,sans-serif;"
    "font-size:13px;line-height:1.5;font-variant-numeric:tabular-nums;overflow-wrap:break-word"
)
FRAME = f"border:{RULE};border-radius:8px;padding:6px 14px;margin:4px 0;max-width:780px;box-sizing:border-box"
TINTS = {
    "blue": "56,132,255",
    "violet": "160,100,245",
    "green": "30,165,110",
    "amber": "230,150,20",
    "red": "235,75,70",
    "grey": "128,128,128",
}
_DTYPE_TINTS = {"bf16": "blue", "bfloat16": "blue", "fp16": "violet", "float16": "violet"}
_FLAG = re.compile(r"--[a-z0-9-]+")
# Terminal escapes, and lone surrogates, which no message to a front end can carry.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(frozen=True)
class View:
    """Something to show, as plain text and as HTML. It is false when there is nothing to show."""

    text: str = ""
    html: str = ""

    def bundle(self) -> dict[str, str]:
        return {"text/plain": self.text, "text/html": self.html}

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        return self.bundle()

    def __repr__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        return bool(self.text or self.html)


Piece = View | str


def as_view(piece: Piece) -> View:
    if isinstance(piece, View):
        return piece
    text = _UNPRINTABLE.sub("\ufffd", hidden_in_line(piece))
    return View(text, escape(text))


def tagged(tag: str, piece: Piece, style: str = "") -> View:
    """The piece inside one HTML element; nothing, when the piece is empty."""
    view = as_view(piece)
    opening = f'{tag} style="{style}"' if style else tag
    return View(view.text, f"<{opening}>{view.html}</{tag}>") if view else view


def join(*pieces: Piece, by: str = " ") -> View:
    """Pieces on one line, without the empty ones."""
    views = [as_view(piece) for piece in pieces if piece]
    return View(by.join(v.text for v in views if v.text), by.join(v.html for v in views if v.html))


def stack(*blocks: View) -> View:
    """Blocks one below the other, without the empty ones."""
    return View("\n".join(b.text for b in blocks if b.text), " ".join(b.html for b in blocks if b.html))


def strong(piece: Piece) -> View:
    return tagged("b", piece, "font-weight:600")


def muted(piece: Piece) -> View:
    return tagged("span", piece, MUTED)


def code(piece: Piece) -> View:
    return tagged("code", piece, f"{MONO};background:none;color:inherit;padding:0")


def _with_whole_flags(piece: Piece) -> View:
    """Browsers would wrap an option at its hyphens."""
    if isinstance(piece, View):
        return piece
    view = as_view(piece)
    return View(view.text, _FLAG.sub(r'<span style="white-space:nowrap">\g<0></span>', view.html))


def arguments(line: str) -> View:
    """A magic's line."""
    return code(_with_whole_flags(line))


def badge(text: str, tint: str = "grey") -> View:
    style = f"background-color:rgba({TINTS[tint]},.2);border-radius:4px;padding:1px 6px;white-space:nowrap"
    return tagged("span", text, style)


def dtype_badge(name: str | None) -> View:
    """A dtype or a precision, tinted when it has 16 bits."""
    return badge(name or "", _DTYPE_TINTS.get((name or "").partition("-")[0], "grey"))


def paragraph(*pieces: Piece) -> View:
    return tagged("div", join(*pieces), "margin:4px 0")


def heading(title: Piece, aside: Piece = "") -> View:
    return tagged("div", join(strong(title), muted(aside), by=" · "), "margin:4px 0")


def section(title: Piece, *blocks: View, aside: Piece = "") -> View:
    """Titled blocks below a rule; nothing, when the blocks are empty."""
    if not any(blocks):
        return View()
    style = f"border-top:{RULE};margin-top:8px;padding-top:4px"
    return tagged("div", stack(heading(title, aside), *blocks), style)


def listing(piece: Piece) -> View:
    """Source or other preformatted text."""
    box = (
        "background-color:rgba(128,128,128,.12);color:inherit;border-radius:4px;padding:6px 10px;margin:4px 0"
    )
    return tagged("pre", piece, f"{MONO};{box};white-space:pre-wrap;max-height:420px;overflow:auto")


def stats(figures: Iterable[tuple[str, Piece]]) -> View:
    """A row of labelled figures that wraps, without those that are empty."""
    shown = [(as_view(label), as_view(value)) for label, value in figures if value]
    cells = " ".join(
        '<div style="display:inline-block;vertical-align:top;margin:3px 18px 3px 0;white-space:nowrap">'
        f'<span style="display:block;font-size:11px;{MUTED}">{label.html}</span> '
        f'<span style="font-size:15px">{value.html}</span></div>'
        for label, value in shown
    )
    return tagged("div", View(" · ".join(f"{label.text} {value.text}" for label, value in shown), cells))


def table(headers: Sequence[str], rows: Iterable[Sequence[Piece]], right: Collection[str] = ()) -> View:
    """A table, without the columns that are empty. `right` names the columns of numbers.

    The last cell of a short row spans the columns that are left.
    """
    body = [[as_view(cell) for cell in row] for row in rows]
    if not body:
        return View()

    def spans(row: list[View], column: int) -> bool:
        return column == len(row) - 1 and len(row) < len(headers)

    kept = [i for i in range(len(headers)) if any(i < len(row) and row[i] for row in body)]
    grid = [[as_view(header) for header in headers], *body] if any(headers) else body
    widths = {
        i: max((len(row[i].text) for row in grid if i < len(row) and not spans(row, i)), default=0)
        for i in kept
    }
    lines, markup = [], []
    for number, row in enumerate(grid):
        is_header = number == 0 and any(headers)
        tag = "th" if is_header else "td"
        look = f";font-size:11px;font-weight:400;{MUTED};border-bottom:{RULE}" if is_header else ""
        texts, cells = [], []
        for place, i in enumerate(i for i in kept if i < len(row)):
            flush_right = headers[i] in right and not spans(row, i)
            texts.append(row[i].text.rjust(widths[i]) if flush_right else row[i].text.ljust(widths[i]))
            align = "right;white-space:nowrap" if flush_right else "left"
            gap = 0 if i == kept[-1] else "12px"
            span = f' colspan="{len(kept) - place}"' if spans(row, i) else ""
            style = (
                f"text-align:{align};vertical-align:baseline;padding:2px {gap} 2px 0;line-height:1.5{look}"
            )
            cells.append(f'<{tag}{span} style="{style}">{row[i].html}</{tag}>')
        lines.append("  ".join(texts).rstrip())
        markup.append(f'<tr style="background:none">{" ".join(cells)}</tr>')
    style = "border-collapse:collapse;table-layout:auto;margin:2px 0;font-size:13px;color:inherit"
    html = f'<div style="overflow-x:auto"><table style="{style}">{" ".join(markup)}</table></div>'
    return View("\n".join(lines), html)


def pairs(rows: Iterable[tuple[str, Piece]]) -> View:
    """Labels beside their values, without those that are empty."""
    return table(("", ""), [(_label(label), value) for label, value in rows if value])


def _label(text: str) -> View:
    """A long label wraps, so that it cannot push its value off a narrow page."""
    return tagged("span", text, f"{MUTED};display:inline-block;width:max-content;max-width:130px")


def callout(label: str, piece: Piece, tint: str = "grey") -> View:
    edge = f"border-left:3px solid rgb({TINTS[tint]});background-color:rgba({TINTS[tint]},.09)"
    text = join(strong(f"{label}:"), _with_whole_flags(piece))
    return tagged("div", text, f"{edge};padding:3px 8px;margin:5px 0")


def finding_list(findings: Iterable[Finding]) -> View:
    return stack(
        *(
            callout(each.level.capitalize(), each.message, "amber" if each.level == "warning" else "grey")
            for each in findings
        )
    )


def page(*blocks: View, style: str = "") -> View:
    """The root of a whole view, which sets its type."""
    view = stack(*blocks)
    if not view:
        return view
    # The last two classes keep MathJax away from dollar signs in users' text.
    opening = f'div class="amp-nb tex2jax_ignore mathjax_ignore" style="{TYPE};{style}"'
    return View(view.text, f"<{opening}>{view.html}</div>")


def card(*blocks: View) -> View:
    """A whole view in a frame."""
    return page(*blocks, style=FRAME)
