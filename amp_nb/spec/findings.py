"""Notes and warnings about a run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

Level = Literal["note", "warning"]
MAX_PER_CODE = 5


@dataclass(frozen=True)
class Finding:
    """One thing worth knowing. The message ends with what to do."""

    code: str
    message: str
    level: Level = "warning"


class Findings:
    """The findings of a run so far: one per code and subject, and few per code."""

    def __init__(self, initial: Iterable[Finding] = ()) -> None:
        self._by_code: dict[str, dict[str, Finding]] = {}
        for finding in initial:
            self.add(finding, subject=finding.message)

    def add(self, finding: Finding, subject: str = "") -> None:
        """Record a finding, replacing an earlier one with the same code and subject."""
        same_code = self._by_code.setdefault(finding.code, {})
        if subject in same_code or len(same_code) < MAX_PER_CODE:
            same_code[subject] = finding

    def warn(self, code: str, message: str, subject: str = "") -> None:
        self.add(Finding(code, message), subject)

    def note(self, code: str, message: str, subject: str = "") -> None:
        self.add(Finding(code, message, "note"), subject)

    def withdraw(self, code: str) -> None:
        self._by_code.pop(code, None)

    def __iter__(self) -> Iterator[Finding]:
        found = [finding for same_code in list(self._by_code.values()) for finding in same_code.values()]
        return iter(sorted(found, key=lambda finding: finding.level != "warning"))
