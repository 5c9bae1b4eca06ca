"""Watching a running program: `doctor`, `watch()` and the runs behind `--run`."""
