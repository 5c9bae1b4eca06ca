"""`autograd-fix check`."""

from __future__ import annotations

import typer

from autograd_fix.cli.options import Exclude, Format, Ignore, Jobs, OutputFile, Paths, Select, StdinFilename
from autograd_fix.cli.output import emit, say
from autograd_fix.report.escaping import count
from autograd_fix.report.formats import OutputFormat
from autograd_fix.report.summary import summary


def check(
    paths: Paths = None,
    select: Select = None,
    ignore: Ignore = None,
    exclude: Exclude = None,
    output_format: Format = OutputFormat.TEXT,
    output_file: OutputFile = None,
    stdin_filename: StdinFilename = None,
    jobs: Jobs = None,
) -> None:
    """Report mistakes, without running any code.

    Exit status: 0 no findings, 1 findings, 2 error.
    """
    from autograd_fix.cli.inputs import gather

    inputs = gather(paths, stdin_filename, select, ignore, exclude, output_file)
    report = inputs.scan(jobs, repairs=output_format in (OutputFormat.TEXT, OutputFormat.JSON)).report
    emit(report, output_format, output_file, diffs=False)  # a diff is shown only beside its verdict
    for line in summary(report):
        say(line)
    if repairs := sum(result.fix is not None for result in report.findings):
        say(f"`autograd-fix apply` shows and verifies {count(repairs, 'repair')}.")
    raise typer.Exit(report.exit_status)
