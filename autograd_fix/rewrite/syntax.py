"""Working with the text of one expression: parentheses and call arguments."""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping

ATOM, POWER, UNARY, LOOSEST = 100, 14, 13, 0
_BINARY: dict[type, int] = {
    ast.BitOr: 7,
    ast.BitXor: 8,
    ast.BitAnd: 9,
    ast.LShift: 10,
    ast.RShift: 10,
    ast.Add: 11,
    ast.Sub: 11,
    ast.Pow: POWER,
}
_TERM = 12
_OTHERS: dict[type, int] = {ast.NamedExpr: 0, ast.Lambda: 1, ast.IfExp: 2, ast.BoolOp: 3, ast.Compare: 6, ast.Await: 15}


def _precedence(node: ast.AST) -> int:
    if isinstance(node, ast.BinOp):
        return _BINARY.get(type(node.op), _TERM)
    if isinstance(node, ast.UnaryOp):
        return 5 if isinstance(node.op, ast.Not) else UNARY
    return _OTHERS.get(type(node), ATOM)


def required_by(parent: ast.AST | None, child: ast.AST) -> int:
    """How tightly an expression must bind to stand in the place of `child`."""
    if isinstance(parent, ast.BinOp):
        binds_right = isinstance(parent.op, ast.Pow)
        return _precedence(parent) + ((child is parent.right) != binds_right)
    if isinstance(parent, ast.UnaryOp | ast.Await):
        return _precedence(parent)
    if isinstance(parent, ast.Compare | ast.BoolOp | ast.IfExp):
        return _precedence(parent) + 1
    is_head = getattr(parent, "func" if isinstance(parent, ast.Call) else "value", None) is child
    if is_head and isinstance(parent, ast.Attribute | ast.Subscript | ast.Call | ast.Starred):
        return ATOM
    return 3 if isinstance(parent, ast.comprehension | ast.FormattedValue) else 1


def fitted(text: str, required: int, *, in_brackets: bool = False) -> str:
    """`text`, in parentheses only if it needs them."""
    try:
        node = ast.parse(f"({text}\n)" if in_brackets else text, mode="eval").body
    except SyntaxError:
        return f"({text})"  # it goes on over several lines
    is_number = isinstance(node, ast.Constant) and isinstance(node.value, int) and required == ATOM
    is_tight = _precedence(node) >= required and not is_number
    is_enclosed = text.startswith("(") and (node.lineno, node.col_offset) > (1, int(in_brackets))
    if is_enclosed and is_tight and text.endswith(")") and len(text.splitlines()) == 1 and required > LOOSEST:
        return fitted(text[1:-1], required)
    return text if is_tight or is_enclosed else f"({text})"


def atom(text: str) -> str:
    return fitted(text, ATOM)


def rewrite_call(
    text: str,
    *,
    function: str | None = None,
    drop: Collection[str] = (),
    rename: Mapping[str, str] | None = None,
    keywords: Mapping[str, str] | None = None,
    named_from: tuple[int, list[str]] | None = None,
) -> str:
    """Change a call, keeping its layout and comments.

    `keywords` are set or added. `named_from` turns the positional arguments from an index on into keywords.
    """
    import libcst as cst

    tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
    newline = "\r\n" if "\r\n" in text else "\n"
    layout = cst.parse_module(f"({text}){newline}")
    statement = cst.ensure_type(layout.body[0], cst.SimpleStatementLine)
    call = cst.ensure_type(cst.ensure_type(statement.body[0], cst.Expr).value, cst.Call)
    pending = dict(keywords or {})
    kept: list[cst.Arg] = []
    for index, argument in enumerate(call.args):
        name = argument.keyword.value if argument.keyword else ""
        if not name and named_from and named_from[0] <= index < named_from[0] + len(named_from[1]):
            argument = argument.with_changes(keyword=cst.Name(named_from[1][index - named_from[0]]), equal=tight)
        elif name in pending:
            argument = argument.with_changes(value=cst.parse_expression(pending.pop(name)))
        elif rename and name in rename:
            argument = argument.with_changes(keyword=cst.Name(rename[name]))
        if name not in drop:
            kept.append(argument)
    last = call.args[-1] if call.args else None
    if pending and kept:
        separator = call.args[-2].comma if len(call.args) > 1 else cst.MaybeSentinel.DEFAULT
        if isinstance(separator, cst.Comma) and "#" in layout.code_for_node(separator):
            separator = cst.MaybeSentinel.DEFAULT
        kept[-1] = kept[-1].with_changes(comma=separator, whitespace_after_arg=cst.SimpleWhitespace(""))
    kept += [cst.Arg(cst.parse_expression(value), cst.Name(name), tight) for name, value in pending.items()]
    if kept and last:
        kept[-1] = kept[-1].with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)
    call = call.with_changes(
        args=kept, lpar=(), rpar=(), func=cst.parse_expression(function) if function else call.func
    )
    return layout.code_for_node(call if kept else call.with_changes(whitespace_before_args=cst.SimpleWhitespace("")))
