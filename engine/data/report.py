"""What became of each row. None is dropped in silence."""

from dataclasses import dataclass, field

_ROWS_LISTED = 20


@dataclass
class Finding:
    outcome: str
    """skipped, shortened or duplicate."""
    reason: str
    count: int = 0
    rows: list[int] = field(default_factory=list)
    """The first few."""

    def __str__(self) -> str:
        rows = ", ".join(map(str, self.rows)) + (", ..." if self.count > len(self.rows) else "")
        return f"{self.count:,} {self.outcome}: {self.reason} ({'row' if self.count == 1 else 'rows'} {rows})."


@dataclass
class Report:
    rows: int = 0
    findings: list[Finding] = field(default_factory=list)

    def add(self, outcome: str, reason: str, row: int) -> None:
        finding = next((old for old in self.findings if (old.outcome, old.reason) == (outcome, reason)), None)
        if finding is None:
            self.findings.append(finding := Finding(outcome, reason))
        finding.count += 1
        if len(finding.rows) < _ROWS_LISTED:
            finding.rows.append(row)

    def count(self, outcome: str) -> int:
        return sum(finding.count for finding in self.findings if finding.outcome == outcome)

    @property
    def used(self) -> int:
        return self.rows - self.count("skipped")

    def lines(self) -> list[str]:
        return [f"{self.used:,} of {self.rows:,} rows are used.", *map(str, self.findings)]
