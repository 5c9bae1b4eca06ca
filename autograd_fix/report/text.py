"""The text format: a finding's story, its diff and its evidence."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from autograd_fix.findings import Tier
from autograd_fix.report.concise import position
from autograd_fix.report.escaping import display_path, printable
from autograd_fix.report.evidence import reproduction_lines, verification_lines
from autograd_fix.report.layout import FILE_WIDTH, padded, styled, wrapped
from autograd_fix.results import Diff, Repair, Report, Result, Status, StoryLine

_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def report_lines(report: Report, width: int | None, diffs: bool = True) -> Iterator[Text]:
    """`width` is the terminal's, or None where there is no terminal."""
    for result in report.findings:
        yield from finding_lines(result, width, diffs)
        yield from evidence_lines(result, width)
        yield from outcome_lines(result, width)
        yield Text()


def finding_lines(result: Result, width: int | None, diffs: bool = True) -> Iterator[Text]:
    colour = "bold red" if result.tier is Tier.SAFE else "bold yellow"
    header = styled((position(result.location), "bold"), " ", (result.rule, colour), f": {result.message}")
    yield from wrapped(header, width, 2) if width else [header]  # one line in a file, for grep
    room = width or FILE_WIDTH
    yield from _story(result, room)
    if result.fix:
        yield Text()
        yield from _repair(result.fix, "Repair:" if result.tier is Tier.SAFE else "Unsafe repair:", room, diffs)
    for number, choice in enumerate(result.choices, 1):
        if diffs or number == 1:
            yield Text()
        yield from _repair(choice, f"Choice {number}:", room, diffs)


def evidence_lines(result: Result, width: int | None) -> Iterator[Text]:
    if result.verification:
        yield Text()
        yield from (verification_lines if result.fix else reproduction_lines)(result.verification, width)


def outcome_lines(result: Result, width: int | None) -> Iterator[Text]:
    line = None
    if result.status is Status.REPAIRED and result.fix:
        paths = dict.fromkeys(display_path(diff.path) for diff in result.fix.diffs)
        unverified = "" if result.verification else ", without verification"
        line = styled(("Written", "bold green"), f" to {', '.join(paths)}{unverified}.")
    elif result.reason:
        opening = "Not written:" if result.fix else "No automatic repair:"
        line = styled((opening, "bold yellow"), f" {result.reason.rstrip('.')}.")
    if line:
        yield from wrapped(line, width or FILE_WIDTH, 2)
    yield from map(styled, result.advice.splitlines())  # unwrapped, so that a command can be copied


def _story(result: Result, width: int) -> Iterator[Text]:
    rows = _merged(result.story)
    if not rows:
        return
    digits = max(len(str(step.location.line)) for step, _ in rows)
    margin = 2 + digits + 2
    # Labels line up after the code. A line that leaves its label no room has it underneath.
    room = max(width - margin - 3 - max(cell_len(label) for _, label in rows), width // 3)
    column = max((size for step, _ in rows if (size := cell_len(printable(step.code))) <= room), default=room)
    homes = {(step.location.path, step.location.cell) for step, _ in rows}
    is_local = homes == {(result.location.path, result.location.cell)}
    for (path, cell), steps in groupby(rows, key=lambda row: (row[0].location.path, row[0].location.cell)):
        if not is_local:
            yield styled((f"  {_home(path, cell)}", "dim"))
        for step, label in steps:
            number, code = (f"  {step.location.line:>{digits}}  ", "dim"), printable(step.code)
            if cell_len(code) > width - margin:
                code = set_cell_size(code, max(width - margin - 3, 1)) + "..."
            if cell_len(code) > column:
                yield styled(number, code)
                number, code = (" " * margin, ""), ""
            yield from wrapped(styled(number, padded(code, column + 3), (label, "cyan")), width, margin + column + 3)


def _merged(story: Sequence[StoryLine]) -> list[tuple[StoryLine, str]]:
    """Each line once, with the labels of all the steps on it."""
    lines = groupby(story, key=lambda step: (step.location.path, step.location.cell, step.location.line))
    groups = [list(steps) for _, steps in lines]
    return [(steps[0], ", ".join(dict.fromkeys(step.label for step in steps))) for steps in groups]


def _repair(repair: Repair, opening: str, width: int, diffs: bool) -> Iterator[Text]:
    yield from wrapped(styled("  ", (opening, "bold"), f" {repair.title}"), width, 4)
    for diff in repair.diffs if diffs else ():
        yield from _diff(diff)
    if repair.note:
        yield from wrapped(styled("  ", ("Note:", "bold"), f" {repair.note}"), width, 4)


def _diff(diff: Diff) -> Iterator[Text]:
    for line in diff.text.split("\n")[:-1]:
        if line.startswith("@"):
            yield styled((f"  {line}", "cyan"), (f" {_home(diff.path, diff.cell)}", "dim"))
        else:  # the marker goes apart, so that it does not shift tab stops
            yield styled((f"  {line[0]}{printable(line[1:])}".rstrip(), _DIFF_STYLES.get(line[0], "")))


def _home(path: Path, cell: int | None) -> str:
    return display_path(path) if cell is None else f"{display_path(path)}, cell {cell}"
