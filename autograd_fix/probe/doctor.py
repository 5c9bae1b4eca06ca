"""`autograd-fix doctor`: run the program under the observer, then report."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from autograd_fix.cli import output
from autograd_fix.probe import launch
from autograd_fix.probe.prescribing import Prescription, prescribe
from autograd_fix.probe.presenting import closing_line, parameter_lines, report_lines, run_json
from autograd_fix.probe.run import Run
from autograd_fix.probe.run_rules import RUN_RULES
from autograd_fix.report.formats import OutputFormat, render
from autograd_fix.results import FileError, Report
from autograd_fix.sources.settings import EVERY_RULE, rule_names


def examine(
    command: Sequence[str],
    *,
    steps: int | None,
    select: Sequence[str],
    ignore: Sequence[str],
    every_parameter: bool,
    output_format: OutputFormat,
    output_file: Path | None,
) -> int:
    """Returns the exit status."""
    selected, ignored = _rules(select), _rules(ignore)
    if output_file:
        output.write_output("", output_file)  # fail now, and not after hours of training
    keeps_stdout = output_file is not None or output_format not in (OutputFormat.JSON, OutputFormat.SARIF)
    with tempfile.TemporaryDirectory(prefix="autograd-fix-", ignore_cleanup_errors=True) as folder:
        orders = {"folder": folder, "steps": steps}
        process = launch.start(command, orders, os.environ, stdout=None if keeps_stdout else sys.stderr)
        interrupted = launch.wait(process)
        reports = launch.read_reports(Path(folder))
    run = Run.of(reports)
    prescriptions = [
        each
        for each in prescribe(run.symptoms)
        if (not select or each.result.rule in selected) and each.result.rule not in ignored
    ]
    trouble = "" if prescriptions else _trouble(run, bool(reports), 0 if interrupted else process.returncode)
    program = Path(next((word for word in command if word.endswith(".py")), command[0])).absolute()
    report = Report(tuple(each.result for each in prescriptions), (FileError(program, trouble),) if trouble else ())
    _write(report, run, prescriptions, every_parameter, output_format, output_file)
    for note in run.notes:
        output.say(f"note: {note}")
    output.say_errors(report)
    if not trouble:
        output.say(closing_line(run, len(prescriptions)))
    return report.exit_status


def _rules(names: Sequence[str]) -> set[str]:
    chosen = {*rule_names(name for name in names if name not in RUN_RULES)}
    return chosen | {name for name in RUN_RULES if name in names or EVERY_RULE in names}


def _trouble(run: Run, saw_torch: bool, status: int) -> str:
    """Why a run without findings cannot be called healthy."""
    if status and not run.stopped_early:
        ending = run.error or (f"exit status {status}" if status > 0 else f"signal {-status}")
        seen = (
            f"{run.steps:,} steps showed no fault" if run.steps > 1 else "it is no autograd mistake that doctor knows"
        )
        return f"the program failed with {ending}, and {seen}"
    if not saw_torch:
        return "no Python process of this command imported torch. Python's -I, -E and -S options keep doctor out"
    if not (run.backward_passes or run.steps):
        return "the program never called `backward()` or an optimizer's `step()`, so there was nothing to examine"
    return ""


def _write(
    report: Report,
    run: Run,
    prescriptions: Sequence[Prescription],
    every_parameter: bool,
    output_format: OutputFormat,
    output_file: Path | None,
) -> None:
    if output_format is OutputFormat.TEXT:
        width = None if output_file else output.width()
        lines = list(report_lines(prescriptions, width))
        if prescriptions or every_parameter:
            lines += parameter_lines(run, width, every_parameter)
        if output_file:
            output.write_output("".join(f"{line.plain}\n" for line in lines), output_file)
        elif lines:
            print()
            output.print_lines(lines)
    elif output_format is OutputFormat.JSON:
        document = json.loads(render(report, output_format))
        for finding, prescription in zip(document["findings"], prescriptions, strict=True):
            finding["command"] = prescription.command or None
        output.write_output(json.dumps(document | {"run": run_json(run)}, indent=2) + "\n", output_file)
    else:
        output.write_output(render(report, output_format), output_file)
