"""The commands, and how any of them ends."""

from __future__ import annotations

import importlib
import io
import os
import signal
import sys
from contextlib import suppress
from typing import Annotated

import typer

from autograd_fix import __version__
from autograd_fix.cli.apply_command import apply
from autograd_fix.cli.check_command import check
from autograd_fix.cli.explain_command import explain
from autograd_fix.cli.output import say
from autograd_fix.cli.verify_command import verify
from autograd_fix.errors import UsageError, internal_error
from autograd_fix.report.escaping import display_path
from autograd_fix.sources.source import SourceError
from autograd_fix.verify.verdict import VerifierError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"autograd-fix {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    """Find the mistakes that stop gradients in PyTorch code, repair them, and verify each repair by running it."""


def server() -> None:
    """Run the language server on standard input and output."""
    from autograd_fix.server import serve

    serve()


app.command()(check)
app.command()(apply)
app.command()(verify)
with suppress(ModuleNotFoundError):
    doctor = importlib.import_module("autograd_fix.cli.doctor_command").doctor
    app.command(context_settings={"allow_interspersed_args": False})(doctor)
app.command()(explain)
app.command()(server)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a narrow locale should not cost the report
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    try:
        try:
            app(prog_name="autograd-fix")
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again
        sys.exit(1)
    except SourceError as error:
        say(f"error: {display_path(error.path)}: {error.cause}")
    except (UsageError, VerifierError) as error:
        say(f"error: {error}")
    except Exception as error:
        say(f"error: {internal_error(error)}")
    sys.exit(2)
