"""One short, seeded run of the user's command on a scratch copy of the sources."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autograd_fix.probe import launch
from autograd_fix.probe.observer.places import Location
from autograd_fix.probe.run import Run
from autograd_fix.probe.scratch_copy import copy_tree
from autograd_fix.sources.source import Source

SECONDS = 600
_MOST_OUTPUT = 1 << 20


@dataclass(frozen=True)
class Stop:
    """A place that keeps a value of the loss from being differentiated."""

    at: Location
    operation: str
    deliberate: bool


@dataclass(frozen=True)
class Trial:
    """All paths are those of the real tree."""

    run: Run
    failure: str = ""  # how the program ended, if not well
    timed_out: bool = False
    output: str = ""
    first_losses: tuple[float, ...] = ()  # up to the first update
    half_precision: bool = False
    rates: tuple[float, ...] = ()
    graphs_kept: int = 0
    stops: tuple[Stop, ...] = ()
    returned: frozenset[tuple[str, str]] = frozenset()  # a function's name, and a part of its result with its type
    traced: bool = False
    lines_run: frozenset[tuple[Path, int]] = frozenset()
    device: str = ""
    torch_version: str = ""

    @property
    def length(self) -> int:
        return self.run.steps or self.run.backward_passes


@dataclass(frozen=True)
class Stage:
    command: str
    cwd: Path
    tree: Path  # the folder that is copied
    scratch: Path
    device: str | None
    python: Path | None

    @property
    def copy(self) -> Path:
        return self.scratch / "copy"

    def perform(
        self, sources: Iterable[Source], wanted: Mapping[Path, Sequence[Sequence[int]]], steps: int, most_steps: int
    ) -> Trial:
        """Run for `steps`, and on up to `most_steps` while no line of one of the `wanted` groups has run."""
        folder = self.scratch / "reports"
        rehearsal = {
            "tree": str(self.tree),
            "copy": str(self.copy),
            "own": str(self.scratch),
            "parent": os.getpid(),
            "files": {str(self.copy / path.relative_to(self.tree)): groups for path, groups in wanted.items()},
            "most_steps": most_steps,
        }
        folder.mkdir()
        try:
            copy_tree(self.tree, self.copy, sources)
            status = self._run({"folder": str(folder), "steps": steps, "rehearsal": rehearsal})
            return self._trial(launch.read_reports(folder), status)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            shutil.rmtree(self.copy, ignore_errors=True)

    def _run(self, orders: dict[str, Any]) -> int | None:
        environment = {**os.environ, "PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1"}
        command = re.sub(rf"(?<![\w/]){re.escape(str(self.tree))}(?![\w.-])", lambda _: str(self.copy), self.command)
        if self.python:
            environment["PATH"] = os.pathsep.join([str(self.python.absolute().parent), environment.get("PATH", "")])
            command = re.sub(r"^\s*python3?(?=\s)", lambda _: shlex.quote(os.path.abspath(self.python or "")), command)
        if self.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        cwd = self.copy / self.cwd.relative_to(self.tree)
        shell = [os.environ.get("COMSPEC", "cmd"), "/c"] if sys.platform == "win32" else ["/bin/sh", "-c"]
        with (self.scratch / "stdout").open("wb") as stdout, (self.scratch / "stderr").open("wb") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            process = launch.start([*shell, command], orders, environment, cwd=cwd, start_new_session=True, **streams)
            try:
                return process.wait(SECONDS)
            except subprocess.TimeoutExpired:
                return None
            finally:
                launch.end_session(process)

    def _trial(self, reports: list[dict[str, Any]], status: int | None) -> Trial:
        run = Run.of(reports)
        symptoms = tuple(
            replace(each, at=self._real(each.at), story=[(self._real(at), label) for at, label in each.story])
            for each in run.symptoms
        )
        failure = ""
        if status and not run.stopped_early:
            last_words = self._text("stderr").strip().rpartition("\n")[2][:200]
            failure = run.error or (f"exit status {status}" + (f" ({last_words})" if last_words else ""))
        trial = Trial(
            replace(run, symptoms=symptoms),
            failure.replace(str(self.copy), str(self.tree)),
            status is None,
            self._text("stdout"),
        )
        if not reports:
            return trial
        first = reports[0]
        losses = [values for step, values in first["losses"] if step == 0][: None if run.steps else 1]
        lines = ((file, line) for report in reports for file, lines in report["lines_run"].items() for line in lines)
        return replace(
            trial,
            first_losses=tuple(value for values in losses for value in values),
            half_precision=first["half_precision"],
            rates=tuple(first["rates"]),
            graphs_kept=first["graphs_kept"],
            stops=tuple(
                Stop(self._real(Location(*each["at"])), each["operation"], each["deliberate"])
                for each in first["stops"]
            ),
            returned=frozenset(map(tuple, first["returned"])),
            traced=first["traced"] and not any(report["probe_errors"] for report in reports),
            lines_run=frozenset((Path(self._real(Location(file, line)).file), line) for file, line in lines),
            device=", ".join(first["devices"]),
            torch_version=first["torch_version"],
        )

    def _real(self, at: Location) -> Location:
        path = Path(at.file)
        return at._replace(file=str(self.tree / path.relative_to(self.copy))) if path.is_relative_to(self.copy) else at

    def _text(self, stream: str) -> str:
        with (self.scratch / stream).open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _MOST_OUTPUT))
            return file.read().decode(errors="replace")
