"""The language server."""

from autograd_fix.server.app import serve

__all__ = ["serve"]
