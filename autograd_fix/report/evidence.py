"""A verdict, what it assumed, and its before/after table."""

from __future__ import annotations

from rich.text import Text

from autograd_fix.report.layout import FILE_WIDTH, styled, table, wrapped
from autograd_fix.verify.verdict import Verdict, Verification

_STYLES = {Verdict.VERIFIED: "bold green", Verdict.REJECTED: "bold red", Verdict.INCONCLUSIVE: "bold yellow"}


def verification_lines(verification: Verification, width: int | None = None) -> list[Text]:
    headline = verification.verdict.value, _STYLES[verification.verdict]
    return _lines(verification, headline, verification.reason, width or FILE_WIDTH)


def reproduction_lines(verification: Verification, width: int | None = None) -> list[Text]:
    """For a finding without a repair, where only the old code ran."""
    headline = ("reproduced", "bold green") if verification.reproduced else ("not reproduced", "bold yellow")
    return _lines(verification, headline, "" if verification.reproduced else verification.reason, width or FILE_WIDTH)


def _lines(verification: Verification, headline: tuple[str, str], reason: str, width: int) -> list[Text]:
    device = f"on {verification.device}" if verification.device else ""
    if device and verification.torch_version:
        device += f" (torch {verification.torch_version})"
    stand_ins = f"with stand-ins for {', '.join(verification.stand_ins)}" if verification.stand_ins else ""
    setting = ", ".join(filter(None, (device, verification.ran, stand_ins)))
    lines = wrapped(styled(headline, f" {setting}" if setting else ""), width, 2)
    for paragraph in reason.splitlines():
        lines += wrapped(styled("  ", paragraph), width, 2)
    if verification.rows:
        rows: list[tuple[str, ...]] = [("", "before", "after")]
        rows += ((row.label, row.before, row.after) for row in verification.rows)
        has_after = any(row.after for row in verification.rows)
        body = table(rows if has_after else [row[:2] for row in rows[1:]], width - 2)
        lines += (styled((f"  {line}", "dim" if has_after and not index else "")) for index, line in enumerate(body))
    for note in verification.notes:
        lines += wrapped(styled(("  note: ", "dim"), note), width, 8)
    return lines
