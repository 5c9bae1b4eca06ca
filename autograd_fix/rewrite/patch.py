"""A repair under construction, and the edits that it comes to."""

from __future__ import annotations

import re
from difflib import SequenceMatcher
from typing import TYPE_CHECKING

from autograd_fix.analysis.diagnosis import Located, NoRepair
from autograd_fix.analysis.modules import Module
from autograd_fix.analysis.values import Value
from autograd_fix.findings import Edit, Span
from autograd_fix.rewrite.editor import Editor
from autograd_fix.rewrite.reviving import revive

if TYPE_CHECKING:
    from autograd_fix.analysis.cuts import CutPath
    from autograd_fix.analysis.trace import Trace

TOKEN = re.compile(r"\w+|\r\n|[ \t]+|.", re.DOTALL)


class Patch:
    def __init__(self) -> None:
        self._editors: dict[Module, Editor] = {}
        self.readers: list[Value] = []  # values off the repaired path that the verifier has to watch
        self.other_paths: list[CutPath] = []  # other losses that the same repair brings back

    def at(self, place: Located) -> Editor:
        """The editor of the file that holds a value or a site."""
        if place.module not in self._editors:
            self._editors[place.module] = Editor(place.module)
        return self._editors[place.module]

    def revive(self, trace: Trace, path: CutPath, *, exact: bool = False) -> None:
        """Remove the cuts on a path. `exact` also spells out the casts and reshapes that are usually needless."""
        revive(self, trace, path, exact=exact)

    def edits(self) -> tuple[Edit, ...]:
        edits = [
            edit for editor in self._editors.values() for whole in editor.edits() for edit in _minimal(editor, whole)
        ]
        if self._editors and not edits:
            raise NoRepair("there is nothing in this code to rewrite")
        return tuple(sorted(edits))


def _minimal(editor: Editor, edit: Edit) -> list[Edit]:
    """Only the tokens that differ, so that an editor keeps the cursor and two repairs rarely touch."""
    old = TOKEN.findall(editor.module.source.text[edit.span.start : edit.span.end])
    new = TOKEN.findall(edit.text)
    offsets = [edit.span.start]
    for token in old:
        offsets.append(offsets[-1] + len(token))
    changes = [
        change for change in SequenceMatcher(None, old, new, autojunk=False).get_opcodes() if change[0] != "equal"
    ]
    if not changes:
        return []
    (_, start, _, new_start, _), (_, _, end, _, new_end) = changes[0], changes[-1]
    return [Edit(Span(edit.span.path, offsets[start], offsets[end]), "".join(new[new_start:new_end]))]
