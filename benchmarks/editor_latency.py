"""How soon diagnostics follow a keystroke, and whether the language server's memory stays flat.

    python benchmarks/editor_latency.py CORPUS

Drives a real server process on a seeded sample of the corpus's files that use torch and have about 1,000 lines.
Each edit changes a statement inside the function in the middle of the file. Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import ast
import asyncio
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

from lsprotocol import types
from pygls.lsp.client import LanguageClient

LINES = range(950, 1101)
TARGET_MS = 50
MEMORY_EDITS = 1000
MOST_GROWTH_MB = 2


class Typist:
    def __init__(self) -> None:
        self.client = LanguageClient("benchmark", "1")
        self._published: asyncio.Queue[types.PublishDiagnosticsParams] = asyncio.Queue()
        self._uri, self._version, self._line = "", 0, 0
        self._indent = ""
        self.complaints = 0

        @self.client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        def published(params: types.PublishDiagnosticsParams) -> None:
            self._published.put_nowait(params)

        @self.client.feature(types.WINDOW_LOG_MESSAGE)
        def logged(params: types.LogMessageParams) -> None:
            print(f"the server could not check a file: {params.message}")
            self.complaints += 1

    async def start(self) -> None:
        await self.client.start_io(sys.executable, "-m", "autograd_fix", "server")
        await self.client.initialize_async(types.InitializeParams(types.ClientCapabilities()))

    async def stop(self) -> None:
        await self.client.shutdown_async(None)
        self.client.exit(None)
        await self.client.stop()

    async def open(self, path: Path) -> float:
        if self._uri:
            closed = types.TextDocumentIdentifier(self._uri)
            self.client.text_document_did_close(types.DidCloseTextDocumentParams(closed))
        text = path.read_text(encoding="utf-8")
        functions = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef)]
        statements = (node.body[-1] for node in functions if node.body[-1].lineno > node.body[0].lineno)
        statement = min(statements, key=lambda node: abs(node.lineno - LINES.start // 2))
        self._uri, self._version = path.as_uri(), 0
        self._line, self._indent = statement.lineno - 1, " " * statement.col_offset
        started = time.perf_counter()
        item = types.TextDocumentItem(self._uri, "python", self._version, text)
        self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))
        return await self._milliseconds_since(started)

    async def edit(self) -> float:
        end = types.Position(self._line + (self._version > 0), 0)
        self._version += 1
        change = types.TextDocumentContentChangePartial(
            range=types.Range(types.Position(self._line, 0), end), text=f"{self._indent}typed = {self._version}\n"
        )
        document = types.VersionedTextDocumentIdentifier(uri=self._uri, version=self._version)
        started = time.perf_counter()
        self.client.text_document_did_change(types.DidChangeTextDocumentParams(document, [change]))
        return await self._milliseconds_since(started)

    def processor_ms(self) -> float:
        """The server's own time so far, which other work on the machine hardly changes. Zero outside Linux."""
        assert self.client._server
        threads = Path(f"/proc/{self.client._server.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e6

    def megabytes(self) -> float:
        assert self.client._server
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.client._server.pid)])) / 1024

    async def _milliseconds_since(self, started: float) -> float:
        while True:
            params = await self._published.get()
            if (params.uri, params.version) == (self._uri, self._version):
                return 1000 * (time.perf_counter() - started)


def candidates(corpus: Path) -> list[Path]:
    texts = ((path, path.read_bytes()) for path in sorted(corpus.rglob("*.py")))
    return [path for path, text in texts if text.count(b"\n") in LINES and b"import torch" in text and b"def " in text]


async def measure(corpus: Path, files: list[Path], edits: int) -> bool:
    typist = Typist()
    await typist.start()
    opening, working, timings = [], [], {path: [] for path in files}
    for path in files:
        opening.append(await typist.open(path))
        for _ in range(edits):
            before = typist.processor_ms()
            timings[path].append(await typist.edit())
            working.append(typist.processor_ms() - before)
    await typist.stop()
    by_speed = sorted(files, key=lambda path: statistics.median(timings[path]))
    every = [each for path in files for each in timings[path]]
    median, slowest = statistics.median(every), by_speed[-1]
    print(f"{len(files)} files, {edits} edits each")
    print(f"edit to diagnostics, median:  {median:6.1f} ms (target {TARGET_MS})")
    if any(working):
        print(f"  server's processor time:    {statistics.median(working):6.1f} ms")
    print(f"  90th percentile:            {statistics.quantiles(every, n=10)[-1]:6.1f} ms")
    print(f"  slowest file's median:      {statistics.median(timings[slowest]):6.1f} ms, {slowest.relative_to(corpus)}")
    print(f"open to diagnostics, median:  {statistics.median(opening):6.1f} ms")
    growth = await memory_growth(by_speed[len(files) // 2])
    return median <= TARGET_MS and growth <= MOST_GROWTH_MB and not typist.complaints


async def memory_growth(path: Path) -> float:
    typist = Typist()
    await typist.start()
    await typist.open(path)
    sizes = []
    for _ in range(10):
        for _ in range(MEMORY_EDITS // 10):
            await typist.edit()
        sizes.append(typist.megabytes())
    await typist.stop()
    print(f"resident MB after each {MEMORY_EDITS // 10} edits:", *(f"{size:.1f}" for size in sizes))
    return sizes[-1] - sizes[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--files", type=int, default=30)
    parser.add_argument("--edits", type=int, default=10, help="for each file")
    arguments = parser.parse_args()
    corpus = arguments.corpus.resolve()
    if not (found := candidates(corpus)):
        parser.error(f"{corpus} has no file that imports torch and has {LINES.start} to {LINES.stop - 1} lines")
    files = random.Random(0).sample(found, min(arguments.files, len(found)))
    return 0 if asyncio.run(measure(corpus, files, arguments.edits)) else 1


if __name__ == "__main__":
    sys.exit(main())
