"""Tries settings, widest first, until one gives a verdict, and writes the report."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from dataclasses import replace
from os.path import basename
from typing import Any

import torch

from . import oracles, side_changes
from .outline import DEFINITIONS, IMPORTS
from .parallel import has_several_gpus
from .plan import SIZE, Setting
from .request import FLAG, GATHER, GRADIENT, HOOK, Request
from .run import Run
from .snippets import replay_data
from .task import Task
from .trial import INCONCLUSIVE, REJECTED, VERIFIED, Outcome, Trial

GUESSES = [
    ("real", (SIZE, SIZE)),
    ("unit", (SIZE, SIZE)),
    ("unit", ()),
    ("real", (SIZE,)),
    ("real", (SIZE,) * 3),
    ("real", (SIZE,) * 4),
]
WIDE_SECONDS = 6.0
TOTAL_SECONDS = 15.0


def answer(request: Request, device: torch.device) -> dict[str, Any]:
    try:
        task = Task(request)
    except SyntaxError as error:
        return {"verdict": REJECTED, "reason": f"the new code does not compile: {error.msg} on line {error.lineno}"}
    if request.new and not task.old.changed and not task.new.changed:
        return {"verdict": REJECTED, "reason": "the code is unchanged"}
    if name := side_changes.unbound_name(task):
        return {"verdict": REJECTED, "reason": f"`{name}` is no longer defined, but is still used"}
    outcome, trial = _search(task, device)
    if outcome.verdict == VERIFIED and (statement := side_changes.unexplained(task)):
        reason = f"the fault is cured, but no finding explains the change to {statement.place}"
        outcome = replace(outcome, verdict=INCONCLUSIVE, reason=reason)
    return {**vars(outcome), **_assumptions(trial), "replay": replay_data(trial)}


def _settings(task: Task) -> Iterator[Setting]:
    starts = list(task.starts())
    replicas = 2 if task.oracles & {HOOK, GATHER} else 1
    slices = [*((roots, False) for roots in starts), (starts[-1], True)]
    if task.only_converts:
        # Such a repair does not depend on shapes, so costly layers and long rollouts add nothing to the evidence.
        yield from (Setting(roots, narrow, is_hasty=not narrow) for roots, narrow in slices)
        yield from (Setting(starts[-1], True, shape, kind) for kind, shape in GUESSES[1:3])
        yield Setting(starts[-1], True, kind="unit", is_generous=True)
    for roots, narrow in slices:
        yield from (Setting(roots, narrow, shape, kind, replicas=replicas) for kind, shape in GUESSES)
    if GRADIENT in task.oracles:
        yield from (Setting(starts[-1], True, shape, "unit", is_generous=True) for shape in ((SIZE, SIZE), ()))


def _search(task: Task, device: torch.device) -> tuple[Outcome, Trial]:
    check = oracles.judge if task.request.new else oracles.reproduce
    started = time.process_time()
    tried: list[tuple[Outcome, Trial]] = []
    slow: set[Any] = set()
    for setting in dict.fromkeys(_settings(task)):
        spent = time.process_time() - started
        if tried and (
            spent > TOTAL_SECONDS or (not setting.narrow and (setting.roots in slow or spent > WIDE_SECONDS))
        ):
            continue
        if setting.narrow and any(outcome.forbids_narrowing for outcome, _ in tried):
            continue
        trial = Trial(task, setting, device)
        outcome = check(trial)
        if outcome.verdict == VERIFIED:
            return _confirmed(outcome, trial)
        if outcome.verdict == REJECTED and setting.replicas > 1 and trial.reference and trial.reference.parallel.calls:
            if oracles.judge(Trial(task, replace(setting, replicas=1), device)).verdict == VERIFIED:
                outcome = replace(outcome, reason=f"it works on one device, but on two replicas {outcome.reason}")
        if outcome.verdict == REJECTED or outcome.progress >= 6:
            return outcome, trial
        if time.process_time() - started - spent > WIDE_SECONDS / 2 and not setting.narrow:
            slow.add(setting.roots)
        tried.append((outcome, trial))
    return max(tried, key=lambda pair: pair[0].progress)


def _confirmed(outcome: Outcome, trial: Trial) -> tuple[Outcome, Trial]:
    """Where an assumption could as well have gone the other way, the repair has to hold either way."""
    assert trial.reference
    setting, others = trial.setting, []
    if trial.plan.guessed_single:
        others.append((replace(setting, other_single=True), "if the listed tensors have another plausible shape"))
    if trial.task.depends_on_shapes and len(setting.shape) > 1:
        oblong = Trial(trial.task, replace(setting, shape=(SIZE - 1, *setting.shape[1:])), trial.device)
        if (result := oracles.compare(oblong)) and result.verdict == REJECTED:
            return replace(result, reason=f"if the inputs are not square, {result.reason}"), oblong
    if FLAG in trial.task.oracles:
        others.append((replace(setting, is_truthy=True), "if the settings are switched on"))
    if trial.reference.parallel.calls:
        replicas = 3 - setting.replicas
        others.append((replace(setting, replicas=replicas), "on one device" if replicas == 1 else "on two replicas"))
    for other, circumstance in others:
        second = Trial(trial.task, other, trial.device)
        result = oracles.judge(second)
        if result.verdict == REJECTED and not (second.reference and second.reference.parallel.has_failed):
            return replace(result, reason=f"{circumstance}, {result.reason}"), second
    return outcome, trial


def _assumptions(trial: Trial) -> dict[str, Any]:
    run = trial.reference
    if run is None:
        return {}
    notes = []
    if run.parallel.calls and not has_several_gpus(trial.device):
        notes.append("DataParallel ran on one device, and on two emulated replicas")
    if run.excused:
        notes.append(f"a stand-in took the place of what could not run at {_listed(list(run.excused))}")
    if trial.plan.steered:
        notes.append("branches were forced, so that every changed line ran")
    if trial.device.type == "mps":
        notes.append("finite differences were taken on the CPU, as MPS has no float64")
    return {"ran": _lines(run), "stand_ins": _stand_ins(run), "notes": notes}


def _listed(places: list[str]) -> str:
    return ", ".join(places[:3]) + (f" and {len(places) - 3} more" if len(places) > 3 else "")


def _stand_ins(run: Run) -> list[str]:
    """Those that took part in the computation, and not every logger and path."""
    keys = [*run.plan.forms, *run.plan.live, *run.plan.optimizers]
    roots = (item for item in run.used.values() if item.owner is None and item.code is None and not item.origin)
    names = (item.name for item in roots if any(re.match(rf"{re.escape(item.key)}(?!\w)", key) for key in keys))
    return [name for name in dict.fromkeys(names) if name.replace(".", "_").isidentifier() and name != "_"]


def _lines(run: Run) -> str:
    """For each scope that matters to the verdict, the range from the first line that ran to the last."""
    ranges: dict[str, dict[str, list[int]]] = {}
    for each in run.covered:
        if (each.path, each.scope) in run.task.watched and not isinstance(each.node, (*IMPORTS, *DEFINITIONS)):
            last = each.node.lineno if each.children else each.region.end[0]
            ranges.setdefault(each.path, {}).setdefault(each.scope, []).extend([each.node.lineno, last])
    parts = []
    for path, scopes in sorted(ranges.items()):
        spans = sorted((min(lines), max(lines)) for lines in scopes.values())
        text = ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in spans)
        prefix = f"{basename(path)} " if len(ranges) > 1 else ""
        parts.append(f"{prefix}{'line' if text.isdigit() else 'lines'} {text}")
    return ", ".join(parts)
