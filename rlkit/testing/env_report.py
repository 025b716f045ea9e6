"""What `check_env` found, and how it prints."""

import dataclasses
import textwrap
from typing import Literal

Severity = Literal["error", "warning"]


@dataclasses.dataclass(frozen=True)
class Finding:
    """An "error" stops training or makes it wrong; a "warning" deserves a look."""

    severity: Severity
    check: str
    message: str


@dataclasses.dataclass(frozen=True)
class EnvReport:
    """The findings, errors first. A fault that recurs is listed once."""

    name: str
    steps: int
    episodes: int
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """Whether there are no errors. There may be warnings."""
        return all(finding.severity != "error" for finding in self.findings)

    def __str__(self) -> str:
        errors = sum(finding.severity == "error" for finding in self.findings)
        verdict = f"{_count(errors, 'error')} and {_count(len(self.findings) - errors, 'warning')}"
        lines = [
            f"{self.name}: {verdict if self.findings else 'no faults found'} in "
            f"{_count(self.steps, 'step')} ({_count(self.episodes, 'finished episode')})."
        ]
        for finding in self.findings:
            text = f"{finding.severity} [{finding.check}] {finding.message}"
            lines.append(textwrap.fill(text, 100, subsequent_indent="    ", break_on_hyphens=False))
        return "\n".join(lines)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
