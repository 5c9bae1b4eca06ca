"""Removing one conversion, while keeping the value, shape and dtype that it gave."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from autograd_fix.analysis import containers
from autograd_fix.analysis.diagnosis import NoRepair, quote
from autograd_fix.analysis.modules import last_name
from autograd_fix.analysis.trace import history_of
from autograd_fix.analysis.values import CONTAINERS, Kind, Op, Value
from autograd_fix.rewrite import syntax
from autograd_fix.rewrite.editor import Editor

if TYPE_CHECKING:
    from autograd_fix.rewrite.patch import Patch

CONSTRUCTOR_DTYPES = {"FloatTensor": "float32", "Tensor": "float32", "DoubleTensor": "float64", "HalfTensor": "float16"}
DTYPE_METHODS = {
    "float32": ".float()",
    "float": ".float()",
    "float64": ".double()",
    "double": ".double()",
    "float16": ".half()",
}


class Conversions:
    def __init__(self, patch: Patch, region: dict[Value, None], *, exact: bool) -> None:
        self._patch, self._region, self._exact = patch, region, exact

    def remove(self, cut: Value) -> None:
        editor, node, operand = self._patch.at(cut), cut.node, cut.inputs[0]
        if cut.name == "autograd.grad":
            flag = cut.args.get(4, "create_graph")
            if flag and not isinstance(flag.node, ast.Constant):
                raise NoRepair(f"`create_graph` is {quote(flag)}, which other calls may need to be false")
            editor.replace(node, syntax.rewrite_call(editor.text(node), keywords={"create_graph": "True"}))
            return
        span, inner = cut.span, operand.span
        if operand.module is not cut.module or not span.start <= inner.start <= inner.end <= span.end:
            raise NoRepair(f"{quote(cut)} is applied indirectly, so it cannot be taken out")
        if cut.library in ("torch", "numpy") and cut.name != "detach":
            editor.replace(node, self._unwrapped(editor, cut))
            return
        is_written = any(value.in_place and value.op is Op.MATH for value in self._region)
        is_a_copy = operand.op is Op.MATH and operand.name == "clone" and not operand.library and not is_written
        text = editor.text(operand.inputs[0].node if is_a_copy else operand.node)
        if cut.name in ("item", "float") and self._exact and not operand.scalar:
            text = f"{syntax.atom(text)}.squeeze()"
        elif cut.name == "tolist" and isinstance(cut.module.parents[node], ast.AugAssign | ast.BinOp):
            text = f"list({text})"
        editor.replace(node, text)

    def _unwrapped(self, editor: Editor, cut: Value) -> str:
        operand = cut.inputs[0]
        is_list = operand.kind in CONTAINERS or (operand.kind is Kind.UNKNOWN and _is_used_as_a_list(cut))
        is_array = cut.library == "numpy"
        text = stacked(editor, operand, self._region, flatten=not is_array) if is_list else editor.text(operand.node)
        if (
            is_list
            and isinstance(cut.node, ast.Call)
            and cut.node.args
            and len(cut.inputs) == 1
            and cut.node.lineno != cut.node.args[0].lineno
        ):
            text = _with_layout(editor, cut.node, text)
        suffix = "" if is_array else self._cast(editor, cut)
        device = cut.args.named.get("device")
        if device and (self._exact or (is_list and not cut.scalar)):
            suffix += f".to({editor.text(device.node)})"
        # `torch.tensor` copies, and the copy may be written to.
        if not is_list and not suffix and cut.identity.mutated and cut.name == "tensor" and self._is_overwritten(cut):
            suffix = ".clone()"
        return syntax.atom(text) + suffix if suffix else text

    def _is_overwritten(self, cut: Value) -> bool:
        writes = (value for value in self._region if value.in_place and value.op is Op.MATH and value.identity is cut)
        return any(not isinstance(write.node, ast.AugAssign) for write in writes)  # `+=` is rewritten instead

    def _cast(self, editor: Editor, cut: Value) -> str:
        dtype = cut.args.named.get("dtype")
        name = last_name(dtype.node) if dtype else CONSTRUCTOR_DTYPES.get(cut.name, "")
        if DTYPE_METHODS.get(name) == ".float()":
            is_double = any(
                value.name == "double" or value.label in ("float64", "double")
                for value in history_of(cut.inputs[0])
                if value.kind is Kind.TENSOR
            )
            return ".float()" if self._exact or is_double else ""
        if name in DTYPE_METHODS:
            return DTYPE_METHODS[name]
        return f".to({editor.text(dtype.node)})" if dtype and (self._exact or name != "dtype") else ""


def _with_layout(editor: Editor, call: ast.Call, text: str) -> str:
    """Keep the line breaks of a constructor whose list stands on lines of its own."""
    function, _, rest = text.partition("(")
    items = editor.text(call.args[0])
    if not rest.startswith(f"{items})"):
        return text
    return syntax.rewrite_call(editor.text(call), function=function) + rest[len(items) + 1 :]


def _is_used_as_a_list(cut: Value) -> bool:
    """For a value out of sight: these constructors are only known to cut a list, and plurals name lists."""
    name = cut.inputs[0].label
    return cut.name in ("tensor", "array") and name.endswith(("losses", "_list", "terms", "penalties"))


def stacked(editor: Editor, items: Value, region: dict[Value, None], *, flatten: bool) -> str:
    """Code for the tensor that a constructor makes of a list. Constructors flatten one-element tensors."""
    torch = editor.qualified("torch")
    node = items.node
    members = containers.items_of(items)
    is_literal = isinstance(node, ast.List | ast.Tuple) and items.op is Op.PACK and items.keys is not None
    if is_literal and len(members) == 1 and members[0].kind not in CONTAINERS and _is_a_number(members[0], flatten):
        return f"{editor.atom(members[0].node)}.reshape(1)"
    if is_literal and not any(isinstance(element, ast.Starred) for element in getattr(node, "elts", ())):
        like = _template(editor, items, region)
        return _stacked_literal(editor, items, region, like, flatten)
    if any(member.kind in CONTAINERS for member in members):
        if not all(_holds_tensors(member, region) for member in members):
            raise NoRepair(f"{quote(items)} mixes tensors with plain numbers in nested lists")
        row = editor.fresh_name("row", node)
        inner = [item for member in members for item in containers.items_of(member)]
        suffix = _flattening(inner, region, flatten)
        return f"{torch}.stack([{torch}.stack({row}){suffix} for {row} in {editor.text(node)}])"
    suffix = _flattening(members, region, flatten)
    if members and not _holds_tensors(items, region):
        item = editor.fresh_name("item", node)
        each = f"{torch}.as_tensor({item}, dtype={torch}.get_default_dtype()).reshape(())"
        return f"{torch}.stack([{each} for {item} in {editor.text(node)}])"
    is_sequence = (
        not isinstance(items.base.node, ast.GeneratorExp)
        and items.base.name not in ("values", "map")
        and "deque" not in editor.module.text_of(items.identity.node)[:20]
        if items.identity.module is editor.module
        else True
    )
    return f"{torch}.stack({editor.text(node) if is_sequence else f'list({editor.text(node)})'}){suffix}"


def _is_a_number(item: Value, flatten: bool) -> bool:
    return item.scalar or (flatten and item.kind is not Kind.VALUES and item.kind is not Kind.ARRAY)


def _is_tensor(item: Value, region: dict[Value, None]) -> bool:
    return item in region or item.kind is Kind.TENSOR or item.is_live


def _holds_tensors(items: Value, region: dict[Value, None]) -> bool:
    return all(item.kind is not Kind.NUMBER or item.severed for item in containers.items_of(items))


def has_no_dimensions(value: Value) -> bool:
    """Whether a value has shape () once its cuts are gone: `.item()` also takes a tensor of shape (1,)."""
    made = value.base
    if made.op is Op.CUT:
        return made.name == "tolist" or (made.inputs[0].kind not in CONTAINERS and has_no_dimensions(made.inputs[0]))
    if made.kind is Kind.VALUES:
        return True
    if made.severed and (
        made.op is Op.MERGE or (made.op is Op.MATH and made.name in ("add", "sub", "mul", "div", "neg", "pow"))
    ):
        return all(
            has_no_dimensions(source) if source.severed else source.scalar or not source.is_live
            for source in made.flows[-8:]
        )
    return made.scalar


def _flattening(members: list[Value], region: dict[Value, None], flatten: bool) -> str:
    numbers = [member for member in members if _is_a_number(member, flatten)]
    if not members:
        return ".view(-1)" if flatten else ""
    return ".view(-1)" if numbers and not all(map(has_no_dimensions, numbers)) else ""


def _leaves(items: Value) -> list[Value]:
    return [
        leaf for item in containers.items_of(items) for leaf in (_leaves(item) if item.kind in CONTAINERS else [item])
    ]


def _template(editor: Editor, items: Value, region: dict[Value, None]) -> str:
    """A tensor whose dtype and device the constants take. It is evaluated again, so it has to be a plain name."""
    inside = ast.walk(items.node)
    live = {
        value.node
        for leaf in _leaves(items)
        if _is_tensor(leaf, region)
        for value in history_of(leaf)
        if value.op is Op.READ and (value.kind is Kind.TENSOR or value.is_live) and value.kind not in CONTAINERS
    }
    names = sorted(
        (node for node in inside if node in live and isinstance(node, ast.Name | ast.Attribute)),
        key=lambda node: (node.lineno, node.col_offset),
    )
    return editor.module.text_of(names[0]) if names else ""


def _stacked_literal(editor: Editor, items: Value, region: dict[Value, None], like: str, flatten: bool) -> str:
    torch = editor.qualified("torch")
    make = f"{like}.new_tensor" if like else f"{torch}.tensor"
    if not any(_is_tensor(leaf, region) for leaf in _leaves(items)):
        return f"{make}({editor.text(items.node)})"
    tensors = [item for item in items.inputs if item.kind not in CONTAINERS and _is_tensor(item, region)]
    unsure = [
        item
        for item in tensors
        if _is_a_number(item, flatten) and not has_no_dimensions(item) and not _is_indexed(item)
    ]
    for item in items.inputs:
        if item.kind in CONTAINERS:
            nested = isinstance(item.node, ast.List | ast.Tuple) and item.keys is not None
            editor.replace(
                item.node,
                _stacked_literal(editor, item, region, like, flatten)
                if nested
                else stacked(editor, item, region, flatten=flatten),
            )
        elif item not in tensors:
            editor.replace(item.node, f"{make}({editor.text(item.node)})")
        elif item in unsure and (len(unsure) < len(items.inputs)):
            editor.append(item.node, ".squeeze()")
    return f"{torch}.stack({editor.text(items.node)})" + (".view(-1)" if len(unsure) == len(items.inputs) else "")


def _is_indexed(item: Value) -> bool:
    """An element picked by constant indices, or arithmetic on such, which people write to get one number."""
    made = item.base
    if made.op is not Op.MATH:
        return False
    if made.name == "getitem":
        return isinstance(made.ref, int)
    return bool(made.flows) and all(source.scalar or _is_indexed(source) for source in made.flows)
