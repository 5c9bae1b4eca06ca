"""The `autograd-fix` command."""

from autograd_fix.cli.app import main

__all__ = ["main"]
