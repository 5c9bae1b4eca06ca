from pathlib import Path

import pytest

import autograd_fix
from autograd_fix.sources.source import Source
from autograd_fix.sources.suppression import is_suppressed, suppression_edit


def at_cut(text):
    return Source(Path("/a.py"), text), text.index("CUT"), "rule"


@pytest.mark.parametrize(
    "text",
    [
        "x = CUT  # autograd-fix: ignore[rule]",
        "x = CUT  # noqa # autograd-fix:ignore [other, rule] because",
        "x = CUT  # autograd-fix: ignore\n",
        "x = f(  # autograd-fix: ignore[rule]\n    CUT,\n)\n",
        "x = f(\n    CUT,\n)  # autograd-fix: ignore[rule]\n",
        "x = f(\n    # autograd-fix: ignore[rule]\n    CUT,\n)\n",
        "x = CUT + \\\r\n    1  # autograd-fix: ignore[rule]\r\n",
        "y = 1\rx = CUT  # autograd-fix: ignore[rule]\r",
        "\fwith CUT:  # autograd-fix: ignore[rule]\n    pass\n",
    ],
)
def test_a_comment_covers_its_statement(text):
    assert is_suppressed(*at_cut(text))


@pytest.mark.parametrize(
    "text",
    [
        "x = CUT  # autograd-fix: ignore[other, rule-two]",
        "x = CUT  # autograd-fix: ignore[]",
        "x = CUT  # autograd-fix: ignore[other",
        "x = CUT  # autograd-fix: ignored",
        "x = CUT, '# autograd-fix: ignore[rule]'",
        "y = 1  # autograd-fix: ignore[rule]\nx = CUT\nz = 1  # autograd-fix: ignore[rule]",
        "# autograd-fix: ignore[rule]\nx = CUT",
        "if y:  # autograd-fix: ignore[rule]\n    x = CUT\n",
    ],
)
def test_and_nothing_else(text):
    assert not is_suppressed(*at_cut(text))


@pytest.mark.parametrize(
    ("text", "silenced"),
    [
        ("x = CUT \r\n", "x = CUT  # autograd-fix: ignore[rule] \r\n"),
        ("x = CUT  # why\n", "x = CUT  # why  # autograd-fix: ignore[rule]\n"),
        ("é = CUT  # autograd-fix: ignore[a] why", "é = CUT  # autograd-fix: ignore[a, rule] why"),
        ("f(\n  CUT,\n)", "f(\n  CUT,  # autograd-fix: ignore[rule]\n)"),
        ("x = CUT + \\\n  1", "x = CUT + \\\n  1  # autograd-fix: ignore[rule]"),
        ("x = CUT, '''\n'''", "x = CUT, '''\n'''  # autograd-fix: ignore[rule]"),
    ],
)
def test_the_edit_puts_the_comment_where_one_can_stand(text, silenced):
    source, offset, rule = at_cut(text)
    assert source.edited([suppression_edit(source, offset, rule)]).text == silenced
    assert is_suppressed(*at_cut(silenced))


def test_a_silenced_finding_is_neither_reported_nor_repaired(write_files, broken):
    text = broken.replace(".item()", ".item()  # autograd-fix: ignore[item-in-loss]")
    path = write_files({"train.py": text}) / "train.py"
    assert autograd_fix.check().findings == autograd_fix.apply(write=True, verify=False).findings == ()
    assert path.read_text() == text
