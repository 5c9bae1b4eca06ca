"""Keeps a program that runs from a scratch copy out of the real tree, and notes which repaired lines it reaches.

This starts with the interpreter, before torch is imported. It guards against accidents, and is no security boundary.
"""

from __future__ import annotations

import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
# Audit events that change the file system, and which of their arguments are paths that get changed.
_CHANGES = {
    "os.remove": (0,),
    "os.rmdir": (0,),
    "os.mkdir": (0,),
    "os.rename": (0, 1),
    "os.symlink": (1,),
    "os.link": (1,),
    "shutil.rmtree": (0,),
}

lines_run: dict[str, set[int]] = {}
returned: set[tuple[str, str]] = set()  # each function of the changed files, with the types that it gave back
_folders: dict[str, str] = {}


def confine(orders: dict[str, Any], report_folder: str) -> None:
    threading.Thread(target=_leave_with_parent, args=(report_folder, orders["parent"]), daemon=True).start()
    _folders.update(tree=orders["tree"], copy=orders["copy"], own=orders["own"])
    # An editable install points at the real tree.
    sys.path[:] = [_in_copy(entry) for entry in sys.path]
    sys.addaudithook(_audit)
    lines_run.update({path: set() for path in orders["files"]})
    sys.settrace(_trace_call)
    threading.settrace(_trace_call)


def _is_inside(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)


def _is_real(path: str) -> bool:
    return _is_inside(path, _folders["tree"]) and not _is_inside(path, _folders["own"])


def _in_copy(entry: str) -> str:
    path = os.path.realpath(entry)
    if not entry or not _is_real(path) or _is_inside(path, os.path.realpath(sys.prefix)):
        return entry
    return os.path.normpath(os.path.join(_folders["copy"], os.path.relpath(path, _folders["tree"])))


def before_writing(file: Any, keeps_content: bool) -> None:
    """A large file is only linked into the copy, so writing to it has to break the link first."""
    if not isinstance(file, (str, bytes, os.PathLike)):
        return
    path = os.path.abspath(os.fsdecode(file))
    real = os.path.realpath(path)
    if not _is_real(real):
        return
    _refuse_in_real_folder(path)
    os.remove(path)
    if keeps_content:
        shutil.copyfile(real, path)


def _refuse_in_real_folder(path: str) -> None:
    if _is_real(os.path.realpath(os.path.dirname(path))):
        raise PermissionError(f"autograd-fix --run does not let the program change {path}")


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and arguments[2] & _WRITING:
        before_writing(arguments[0], keeps_content=not arguments[2] & os.O_TRUNC)
    elif event == "os.truncate":
        before_writing(arguments[0], keeps_content=True)
    elif event in _CHANGES and arguments[-1] in (None, -1):  # else the path is relative to an open folder
        for index in _CHANGES[event]:
            path = os.path.abspath(os.fsdecode(arguments[index]))
            if not (event == "os.mkdir" and os.path.isdir(path)):
                _refuse_in_real_folder(path)


def _trace_call(frame: FrameType, event: str, argument: Any) -> Any:
    file = frame.f_code.co_filename
    try:
        seen = lines_run.get(file if file.startswith("<") or os.path.isabs(file) else os.path.abspath(file))
    except OSError:  # the working folder is gone
        return None
    if seen is None:
        return None

    def trace_line(frame: FrameType, event: str, argument: Any) -> Any:
        seen.add(frame.f_lineno)
        frame.f_locals  # noqa: B018  (refreshes a snapshot that would keep the last step's graph alive)
        if event == "return":
            name = frame.f_code.co_name
            returned.update((name, kind) for kind in _types(argument) if not name.startswith("<"))
        return trace_line

    return trace_line


def _types(value: Any, path: str = "") -> Iterator[str]:
    if type(value) in (list, tuple, dict) and path.count("/") < 3:
        for key, item in islice(value.items() if type(value) is dict else enumerate(value), 16):
            yield from _types(item, f"{path}/{key if type(key) is str or type(value) is tuple else ''}")
    elif any(kind.__name__ == "Tensor" for kind in type(value).__mro__):
        yield f"{path} tensor"
    elif isinstance(value, float) or type(value).__module__ == "numpy":
        yield f"{path} number"


def _leave_with_parent(report_folder: str, parent: int) -> None:
    """Workers that start a session of their own, as torchrun's do, are out of reach of a signal to the group."""
    while os.path.isdir(report_folder):
        time.sleep(0.2)
        if sys.platform != "win32":
            try:
                os.kill(parent, 0)
            except OSError:
                break
    os._exit(1)
