"""Editors that differ in what they can do, and in how they count columns."""

import pytest
from lsp_editor import capable_client, running_editor
from lsp_programs import REPAIRED, TRAIN
from lsprotocol import types
from pygls.exceptions import JsonRpcInvalidParams

pytestmark = pytest.mark.asyncio

WIDE = TRAIN.replace("loss = error", "name = 'é漢🔥'; loss = error")
TEXTS = {
    "wide": WIDE,
    "crlf": WIDE.replace("\n", "\r\n"),
    "cr": WIDE.replace("\n", "\r"),
    "breaks that are not line ends": WIDE.replace("\n\n\n", "\n# \u2028\x85\n\f\n"),
    "bom": "\ufeffimport torch; w = torch.ones(1, requires_grad=True); (w.sum() + w.abs().sum().item()).backward()",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
async def test_positions_are_right_in_each_encoding(tmp_path, encoding):
    capabilities = capable_client()
    capabilities.general = types.GeneralClientCapabilities(position_encodings=[encoding])
    async with running_editor(capabilities, {"verify": False}) as editor:
        assert editor.encoding == encoding
        for name, text in TEXTS.items():
            uri = editor.open(tmp_path / name / "train.py", text.replace(".item()", ".float()"))
            editor.replace(uri, "float", "item")
            (found,) = await editor.diagnostics(uri)
            assert editor.text_at(uri, found.range) in ("penalty.item()", "w.abs().sum().item()"), name
            await editor.apply((await editor.actions(uri, found.range))[0])
            assert editor.texts[uri] == text.replace(".item()", ""), name


@pytest.mark.torch
async def test_a_client_that_cannot_resolve_gets_its_edits_at_once(tmp_path):
    async with running_editor(types.ClientCapabilities()) as editor:
        uri = editor.open(tmp_path / "train.py", TRAIN)
        repair, ignore = await editor.actions_at_finding(uri)
        (fix_all,) = await editor.actions(uri, only=["source.fixAll"])
        assert "(verified on " in repair.title
        assert ignore.edit.changes[uri]
        assert fix_all.edit.changes == repair.edit.changes
        await editor.apply(repair)
        assert editor.texts[uri] == REPAIRED


async def test_an_edit_given_at_once_names_its_version(tmp_path):
    capabilities = capable_client()
    capabilities.text_document.code_action.resolve_support = None
    async with running_editor(capabilities, {"verify": False}) as editor:
        uri = editor.open(tmp_path / "train.py", TRAIN)
        editor.replace(uri, "pow(2)", "pow(4)")
        (change,) = (await editor.actions_at_finding(uri))[0].edit.document_changes
        assert (change.text_document.uri, change.text_document.version) == (uri, 2)


async def test_a_bad_option_is_refused_by_name():
    with pytest.raises(JsonRpcInvalidParams, match="`verify`"):
        async with running_editor(capable_client(), {"verify": "no"}):
            pass
