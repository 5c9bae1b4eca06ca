"""A small editor for the tests: it holds buffers, drives a real server process, and applies the edits that it gets."""

import asyncio
import re
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from lsprotocol import types
from pygls.uris import to_fs_path
from pytest_lsp import ClientServerConfig, client_capabilities

TIMEOUT = 90
BYTES_PER_UNIT = {"utf-8": 1, "utf-16": 2, "utf-32": 4}


def capable_client():
    """Neovim's capabilities, which include resolving actions lazily, with VS Code's further ones."""
    capabilities = client_capabilities("neovim@v0.11.0")
    capabilities.general = None
    capabilities.notebook_document = types.NotebookDocumentClientCapabilities(
        types.NotebookDocumentSyncClientCapabilities()
    )
    capabilities.text_document.code_action.disabled_support = True
    capabilities.workspace.workspace_edit.document_changes = True
    capabilities.workspace.did_change_watched_files.dynamic_registration = True
    return capabilities


@asynccontextmanager
async def running_editor(capabilities, options=None, arguments=("-m", "autograd_fix", "server")):
    client = await ClientServerConfig([sys.executable, *arguments]).start()
    editor = Editor(client)
    try:
        params = types.InitializeParams(capabilities=capabilities, initialization_options=options)
        editor.encoding = (await client.initialize_session(params)).capabilities.position_encoding
        yield editor
        if editor.process.returncode is None:
            await asyncio.wait_for(client.shutdown_session(), TIMEOUT)
    finally:
        if editor.process.returncode is None:
            editor.process.terminate()
        await client.stop()


async def until(condition):
    async def poll():
        while not (result := condition()):
            await asyncio.sleep(0.01)
        return result

    return await asyncio.wait_for(poll(), TIMEOUT)


class Editor:
    def __init__(self, client):
        self.client = client
        self.process = client._server
        self.encoding = "utf-16"
        self.texts = {}
        self.versions = {}
        self.published = {}
        self.notebooks = {}
        self.registrations = []
        del client.protocol.fm.features[types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS]  # its handler drops the version

        @client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        def published(params):
            self.published[params.uri] = params

        @client.feature(types.CLIENT_REGISTER_CAPABILITY)
        def registered(params):
            self.registrations += params.registrations

    def open(self, path, text=None):
        uri = path if isinstance(path, str) else path.as_uri()
        item = self._item(uri, path.read_bytes().decode() if text is None else text)
        self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))
        return uri

    def open_notebook(self, path, cells):
        """Each cell is a text of Python, or a pair of language and text. Returns the cells' addresses."""
        notebook = path.as_uri()
        items = [self._cell(notebook, number, cell) for number, cell in enumerate(cells)]
        document = types.NotebookDocument(notebook, "jupyter-notebook", 1, [_notebook_cell(item) for item in items])
        self.client.notebook_document_did_open(types.DidOpenNotebookDocumentParams(document, items))
        return [item.uri for item in items]

    def insert_cell(self, path, index, text):
        item = self._cell(path.as_uri(), f"new{index}", text)
        array = types.NotebookCellArrayChange(index, 0, [_notebook_cell(item)])
        self._change_cells(path.as_uri(), structure=types.NotebookDocumentCellChangeStructure(array, did_open=[item]))

    def close(self, uri):
        if notebook := self.notebooks.get(uri):
            closed = [cell for cell, owner in self.notebooks.items() if owner == notebook]
            cells = [types.TextDocumentIdentifier(cell) for cell in closed]
            params = types.DidCloseNotebookDocumentParams(types.NotebookDocumentIdentifier(notebook), cells)
            self.client.notebook_document_did_close(params)
        else:
            closed = [uri]
            self.client.text_document_did_close(types.DidCloseTextDocumentParams(types.TextDocumentIdentifier(uri)))
        for each in closed:
            del self.texts[each], self.versions[each]
            self.notebooks.pop(each, None)

    def replace(self, uri, old, new):
        self._change(uri, [types.TextEdit(self.range_of(uri, old), new)])

    def touch(self, path, change=types.FileChangeType.Changed):
        event = types.FileEvent(path.as_uri(), change)
        self.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams([event]))

    async def diagnostics(self, uri):
        """Those of the buffer's present version."""
        await until(lambda: uri in self.published and self.published[uri].version == self.versions[uri])
        return list(self.published[uri].diagnostics)

    async def rules_become(self, uri, rules):
        await until(lambda: uri in self.published and [d.code for d in self.published[uri].diagnostics] == rules)

    def action_params(self, uri, place=None, only=None, trigger=None):
        place = place or types.Range(types.Position(0, 0), types.Position(0, 0))
        context = types.CodeActionContext([], only, trigger)
        return types.CodeActionParams(types.TextDocumentIdentifier(uri), place, context)

    async def actions(self, *args, **kwargs):
        request = self.client.text_document_code_action_async(self.action_params(*args, **kwargs))
        return list(await asyncio.wait_for(request, TIMEOUT))

    async def actions_at_finding(self, uri, index=0):
        return await self.actions(uri, (await self.diagnostics(uri))[index].range)

    async def hover(self, uri, position):
        params = types.HoverParams(types.TextDocumentIdentifier(uri), position)
        hover = await asyncio.wait_for(self.client.text_document_hover_async(params), TIMEOUT)
        return hover and hover.contents.value

    async def apply(self, action):
        """Make the action's edit, opening files as an editor would. Returns the text edits by document."""
        edit = action.edit or (await asyncio.wait_for(self.client.code_action_resolve_async(action), TIMEOUT)).edit
        changes = dict(edit.changes or {})
        for change in edit.document_changes or ():
            assert change.text_document.version == self.versions.get(change.text_document.uri)
            changes[change.text_document.uri] = change.edits
        for uri, edits in changes.items():
            if uri not in self.texts:
                self.open(Path(to_fs_path(uri)))
            self._change(uri, edits)
        return changes

    def text_at(self, uri, place):
        text = self.texts[uri] if uri in self.texts else Path(to_fs_path(uri)).read_bytes().decode()
        return text[self._offset(text, place.start) : self._offset(text, place.end)]

    def range_of(self, uri, part):
        text = self.texts[uri]
        start = text.index(part)
        return types.Range(self._position(text[:start]), self._position(text[: start + len(part)]))

    def _item(self, uri, text, language="python"):
        self.texts[uri], self.versions[uri] = text, 1
        self.published.pop(uri, None)
        return types.TextDocumentItem(uri, language, 1, text)

    def _cell(self, notebook, name, cell):
        language, text = ("python", cell) if isinstance(cell, str) else cell
        uri = f"{notebook.replace('file:', 'vscode-notebook-cell:')}#{name}"
        self.notebooks[uri] = notebook
        return self._item(uri, text, language)

    def _change(self, uri, edits):
        changes = []
        for edit in sorted(edits, key=lambda edit: (edit.range.start.line, edit.range.start.character), reverse=True):
            text = self.texts[uri]
            start, end = self._offset(text, edit.range.start), self._offset(text, edit.range.end)
            self.texts[uri] = text[:start] + edit.new_text + text[end:]
            changes.append(types.TextDocumentContentChangePartial(range=edit.range, text=edit.new_text))
        self.versions[uri] += 1
        document = types.VersionedTextDocumentIdentifier(uri=uri, version=self.versions[uri])
        if uri in self.notebooks:
            content = [types.NotebookDocumentCellContentChanges(document, changes)]
            self._change_cells(self.notebooks[uri], text_content=content)
        else:
            self.client.text_document_did_change(types.DidChangeTextDocumentParams(document, changes))

    def _change_cells(self, notebook, **changes):
        event = types.NotebookDocumentChangeEvent(cells=types.NotebookDocumentCellChanges(**changes))
        document = types.VersionedNotebookDocumentIdentifier(uri=notebook, version=sum(self.versions.values()))
        self.client.notebook_document_did_change(types.DidChangeNotebookDocumentParams(document, event))

    def _codec(self):
        name = getattr(self.encoding, "value", self.encoding)
        return name if name == "utf-8" else f"{name}-le", BYTES_PER_UNIT[name]

    def _position(self, head):
        codec, size = self._codec()
        lines = re.split(r"\r\n|\r|\n", head)
        return types.Position(len(lines) - 1, len(lines[-1].encode(codec)) // size)

    def _offset(self, text, position):
        codec, size = self._codec()
        start = [0, *(match.end() for match in re.finditer(r"\r\n|\r|\n", text))][position.line]
        head = text[start:].encode(codec)[: position.character * size].decode(codec)
        assert "\n" not in head and "\r" not in head
        return start + len(head)


def _notebook_cell(item):
    kind = types.NotebookCellKind.Markup if item.language_id == "markdown" else types.NotebookCellKind.Code
    return types.NotebookCell(kind, item.uri)
