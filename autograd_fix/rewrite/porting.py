"""Making an operation on a repaired path work on tensors: numpy and math become torch, and `+=` stays harmless."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from autograd_fix.analysis import facts
from autograd_fix.analysis.diagnosis import NoRepair, Site, quote
from autograd_fix.analysis.modules import last_name
from autograd_fix.analysis.trace import TRANSPARENT, reachable
from autograd_fix.analysis.values import CONTAINERS, Kind, Op, Value
from autograd_fix.rewrite import syntax, twins
from autograd_fix.rewrite.conversions import has_no_dimensions, stacked
from autograd_fix.rewrite.editor import Editor

if TYPE_CHECKING:
    from autograd_fix.rewrite.patch import Patch


class Porter:
    def __init__(self, patch: Patch, region: dict[Value, None], *, exact: bool) -> None:
        self._patch, self._region, self._exact = patch, region, exact

    def port(self, value: Value) -> None:
        editor, node = self._patch.at(value), value.node
        if value.op is Op.FRESH:
            self._buffer(editor, value)
        elif value.library in facts.ARRAY_LIBRARIES:
            self._function(editor, value)
        elif isinstance(node, ast.BinOp | ast.AugAssign):
            self._operator(editor, value)
        elif value.library == "builtins":
            self._builtin(editor, value)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and not value.library and value.inputs:
            self._method(editor, value, node.func)
        elif value.name == "setitem" and value.kind is Kind.ARRAY and value.inputs[0] not in self._region:
            raise NoRepair(f"{quote(value)} writes into a numpy array")
        elif (
            value.name == "getitem"
            and isinstance(node, ast.Subscript)
            and "::-" in editor.text(node.slice).replace(" ", "")
        ):
            raise NoRepair(f"torch has no negative slice step, as in {quote(value)}")

    def _source(self, operand: Value) -> Value:
        return operand.inputs[0] if operand.op is Op.CUT and operand.name == "implicit" else operand

    def _as_tensor(self, editor: Editor, operand: Value, beside: Value) -> None:
        """Give a constant array or number the dtype and device of the tensor that it meets."""
        like = beside.node
        while not isinstance(like, ast.Name) and (inner := _first_operand(beside, self._region)):
            beside, like = inner, inner.node
        if isinstance(like, ast.Name) and beside.kind not in CONTAINERS and beside.module is operand.module:
            editor.replace(operand.node, f"{like.id}.new_tensor({editor.text(operand.node)})")
        else:
            torch = editor.qualified("torch")
            editor.replace(
                operand.node, f"{torch}.as_tensor({editor.text(operand.node)}, dtype={torch}.get_default_dtype())"
            )

    def _operator(self, editor: Editor, value: Value) -> None:
        left, right = value.inputs[:2]
        for operand, other in ((left, right), (right, left)):
            is_array = operand.kind is Kind.ARRAY or (
                operand.kind is Kind.UNKNOWN
                and other.kind is Kind.ARRAY
                and not operand.scalar
                and operand.grad > 1
                and self._exact
            )
            if operand not in self._region and is_array:
                if isinstance(value.node, ast.AugAssign) and operand is left:
                    raise NoRepair(f"{quote(value)} writes into a numpy array")
                self._as_tensor(editor, operand, other)
        if isinstance(node := value.node, ast.AugAssign) and not self._may_stay_in_place(value):
            editor.spell_out(node)

    def _may_stay_in_place(self, value: Value) -> bool:
        """On a tensor `+=` overwrites: the total must be its own, and must have room for the term's shape."""
        total, term = value.inputs[:2]
        if value.name not in ("add", "sub") and (term.is_live or term.severed):
            return False  # a product's backward needs the old total
        origins = reachable(
            [total],
            lambda at: at.inputs[:1] if at.op is Op.CUT and at.severed else at.flows if at.op in TRANSPARENT else (),
        )
        if any(at.op is Op.READ and at.label != total.label for at in origins):
            return False  # another name holds the same tensor
        made = [at for at in origins if at.op not in TRANSPARENT and not (at.op is Op.CUT and at.severed)]
        is_own = all(
            at.name in ("add", "sub") or (at.op in (Op.CONSTANT, Op.FRESH, Op.CUT) and not at.leaf) for at in made
        )
        starts_as_number = all(at.op is Op.CONSTANT or at.node is value.node for at in made)
        return is_own and (starts_as_number or has_no_dimensions(term) or not term.severed)

    def _builtin(self, editor: Editor, value: Value) -> None:
        # `max(0, x)` returns the plain number when that one wins, and a number cannot be backpropagated.
        operands = value.args.positional
        if value.name in ("max", "min") and len(operands) == 2 and sum(item in self._region for item in operands) == 1:
            tensor, bound = operands if operands[0] in self._region else operands[::-1]
            if bound.kind is not Kind.TENSOR:
                side = "min" if value.name == "max" else "max"
                editor.replace(value.node, f"{editor.atom(tensor.node)}.clamp({side}={editor.text(bound.node)})")

    def _method(self, editor: Editor, value: Value, method: ast.Attribute) -> None:
        receiver, name = value.inputs[0], value.name
        if receiver.kind not in (Kind.ARRAY, Kind.NUMBER):
            if (name == "cpu" and self._leads_to_numpy(value)) or (name == "clone" and self._is_part_of_a_cut(value)):
                editor.replace(value.node, editor.text(method.value))
        elif name == "astype" and len(value.inputs) == 2:
            is_double = (
                last_name(value.inputs[1].node) in ("float64", "double", "float")
                or value.inputs[1].constant == "float64"
            )
            editor.replace(value.node, editor.atom(method.value) + (".double()" if is_double else ".float()"))
        elif name == "transpose" and len(value.inputs) > 1:
            editor.replace(
                value.node,
                syntax.rewrite_call(editor.text(value.node), function=f"{editor.atom(method.value)}.permute"),
            )
        elif name in twins.ARRAY_METHODS:
            self._call(editor, value, twins.TWINS[f"numpy.{name}"], editor.atom(method.value), is_method=True)
        elif name not in twins.SAME_METHODS:
            raise NoRepair(f"the array method `.{name}()` has no torch twin; this step needs a differentiable form")

    def _is_part_of_a_cut(self, copy: Value) -> bool:
        """`.detach().clone()` copies to be safe from the original, which is now the point."""
        is_written = any(value.in_place and value.op is Op.MATH for value in self._region)
        return copy.inputs[0].op is Op.CUT and not is_written

    def _leads_to_numpy(self, value: Value) -> bool:
        """`.cpu()` in `x.detach().cpu().numpy()` is only there for numpy's sake."""
        node = value.node
        while isinstance(above := value.module.parents[node], ast.Attribute):
            if above.attr in ("numpy", "tolist", "item"):
                return True
            node = value.module.parents[above] if above.attr != "data" else above
        return isinstance(above, ast.Call) and last_name(above) in ("array", "asarray")

    def _function(self, editor: Editor, value: Value) -> None:
        node = value.node
        assert isinstance(node, ast.Call)
        twin = twins.TWINS.get(value.ref)
        called = quote(Site(value.module, node.func))
        if value.ref in ("numpy.flip", "numpy.transpose") and self._rearranges(editor, value):
            return
        if twin is None or value.args.open or (value.ref == "math.log" and len(value.inputs) > 1):
            raise NoRepair(f"{called} has no torch twin; this step needs a differentiable form that a person chooses")
        operands = [self._source(operand) for operand in value.args.positional[: twin.arrays]]
        on_path = next((self._source(item) for item in value.args.positional if item in self._region), None)
        if on_path is None:
            raise NoRepair(f"{called} takes the value in a way that has no torch twin")
        constants = [operand for operand in operands if operand not in self._region and not operand.is_live]
        if (
            value.name in ("maximum", "minimum")
            and len(value.inputs) == 2
            and len(constants) == 1
            and constants[0].kind is Kind.NUMBER
        ):
            side = "min" if value.name == "maximum" else "max"
            bound = f"{side}={editor.text(constants[0].node)}"
            editor.replace(node, f"{editor.qualified('torch')}.clamp({editor.text(on_path.node)}, {bound})")
            return
        for operand in operands:
            if operand.kind in CONTAINERS and not twin.takes_list and operand not in constants:
                editor.replace(operand.node, stacked(editor, operand, self._region, flatten=False))
            elif operand in constants and not (value.name == "where" and operand.kind is Kind.NUMBER):
                if value.name == "where" and operand is operands[0]:
                    editor.replace(operand.node, f"{editor.qualified('torch')}.as_tensor({editor.text(operand.node)})")
                else:
                    self._as_tensor(editor, operand, on_path)
        self._call(editor, value, twin, editor.qualified("torch"), is_method=False)

    def _rearranges(self, editor: Editor, value: Value) -> bool:
        """Torch wants the axes as a sequence, and has no default for them."""
        array, axes = self._source(value.inputs[0]), value.args.get(1, "axis", "axes")
        if axes is None or array.kind in CONTAINERS or not (axes.kind in CONTAINERS or isinstance(axes.constant, int)):
            return False
        listed = editor.text(axes.node) if axes.kind in CONTAINERS else f"[{editor.text(axes.node)}]"
        name = "flip" if value.name == "flip" else "permute"
        editor.replace(value.node, f"{editor.qualified('torch')}.{name}({editor.text(array.node)}, {listed})")
        return True

    def _call(self, editor: Editor, value: Value, twin: twins.Twin, owner: str, *, is_method: bool) -> None:
        keywords = twins.ROLL_KEYWORDS if twin.name == "roll" else twins.KEYWORDS
        if unknown := set(value.args.named) - set(keywords) - twins.SAME_KEYWORDS:
            raise NoRepair(f"the option `{min(unknown)}` of {quote(value)} has no torch twin")
        has_axis = "axis" in value.args.named or len(value.args.positional) > twin.arrays
        given = {keywords.get(name, name) for name in value.args.named} | ({"dim"} if has_axis else set())
        name = twin.with_axis if has_axis and twin.with_axis else twin.name
        text = syntax.rewrite_call(
            editor.text(value.node),
            function=f"{owner}.{name}",
            rename=keywords,
            keywords={key: default for key, default in twin.defaults.items() if key not in given},
            named_from=(twin.arrays - is_method, list(twin.options)),
        )
        editor.replace(value.node, text)

    def _buffer(self, editor: Editor, value: Value) -> None:
        if len(value.inputs) != 1:
            raise NoRepair(f"{quote(value)} makes a numpy array that the gradient would have to pass through")
        editor.replace(
            value.node,
            syntax.rewrite_call(editor.text(value.node), function=f"{editor.qualified('torch')}.{value.name}"),
        )


def _first_operand(value: Value, region: dict[Value, None]) -> Value | None:
    """The operand on the path, when it is written inside this expression."""
    if value.op not in (Op.MATH, Op.CUT):
        return None
    operands = [operand for operand in value.inputs if operand in region or operand.is_live]
    return operands[0] if operands else None
