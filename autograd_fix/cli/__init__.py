"""The `autograd-fix` command."""

from autograd_fix.cli.entry import main

__all__ = ["main"]
