"""Turning a diagnosis into edits."""
