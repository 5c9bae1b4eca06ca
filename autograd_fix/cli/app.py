"""The commands."""

from __future__ import annotations

from typing import Annotated

import typer

from autograd_fix import __version__
from autograd_fix.cli.apply_command import apply
from autograd_fix.cli.check_command import check
from autograd_fix.cli.doctor_command import doctor
from autograd_fix.cli.explain_command import explain
from autograd_fix.cli.verify_command import verify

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
app.command(context_settings={"allow_interspersed_args": False})(doctor)
app.command()(explain)
app.command()(server)
