"""Moving hooks from the outputs of DataParallel onto the tensors inside `forward`."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import TYPE_CHECKING

from autograd_fix.analysis import containers, timeline
from autograd_fix.analysis.diagnosis import NoRepair, Site, quote
from autograd_fix.analysis.modules import FunctionNode, last_name
from autograd_fix.analysis.names import BUILTINS
from autograd_fix.analysis.replicas import SilentHook
from autograd_fix.analysis.trace import Trace
from autograd_fix.analysis.values import CONTAINERS, Frame, Kind, Op, Value
from autograd_fix.rewrite import syntax
from autograd_fix.rewrite.editor import Editor

if TYPE_CHECKING:
    from autograd_fix.rewrite.patch import Patch

LOOSE = (ast.For, ast.If, ast.Expr, ast.Assign, ast.FunctionDef)


class HookMove:
    """All the silent hooks on the outputs of one call."""

    def __init__(self, patch: Patch, trace: Trace, hooks: Sequence[SilentHook]) -> None:
        if missing := next((item for item in hooks if item.inner is None), None):
            raise NoRepair(f"the loss is not built from {quote(missing.hook.inputs[0])}, inside `forward` either")
        self.patch, self.trace, self.hooks = patch, trace, hooks
        self.call = hooks[0].gathered
        self.caller = patch.at(self.call)
        self.inner = {item.gathered: item.inner for item in hooks if item.inner}
        self.forward = self._forward()
        self.model = patch.at(Site(self.forward.module, self.forward.node))
        self.statements = list(dict.fromkeys(self._statement(item.hook) for item in hooks))
        self.outputs = self._outputs()

    def write(self) -> None:
        self._check_nothing_else_moves()
        retained = [item for item in self.hooks if item.hook.name == "retain_grad"]
        if retained or not self._is_self_contained():
            self._pass_as_callback(retained)
        else:
            self._move_directly()

    def _forward(self) -> Frame:
        frames = {read.frame for read in self.inner.values()}
        frame = frames.pop()
        if frames or frame.name != "forward" or frame.caller is None or frame.caller.frame is not self.call.frame:
            raise NoRepair("the hooked tensors are not all at hand in the wrapped module's `forward`")
        return frame

    def _statement(self, hook: Value) -> ast.stmt:
        """The hook's statement, or the loop or condition around it, beside the call of the model."""
        own = timeline.statement_in(hook, self.call.frame)
        statement = own and timeline.lifted(own, self.call.frame, self.call.statement)
        if statement is None or statement is self.call.statement or not isinstance(statement, LOOSE):
            raise NoRepair("the hook is registered too far from the call of the model to be moved")
        return statement

    def _outputs(self) -> dict[str, list[Value]]:
        """The reads of the model's outputs in the moved statements, by their code."""
        inside = {node for statement in self.statements for node in ast.walk(statement)}
        module, first, last = self.call.module, self.call.time, self.hooks[0].backward.time
        reads = [
            value
            for value in self.trace.values[first:last]
            if value.op is Op.READ and value.node in inside and self._is_output(value)
        ]
        local = {node.id for node in inside if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        nodes = {read.node for read in reads if isinstance(getattr(read.node, "ctx", None), ast.Load)}
        found: dict[str, list[Value]] = {}
        for read in reads:
            is_fixed = local.isdisjoint(node.id for node in ast.walk(read.node) if isinstance(node, ast.Name))
            parent = module.parents[read.node]
            is_indexed = parent in nodes and local.isdisjoint(
                node.id for node in ast.walk(parent) if isinstance(node, ast.Name)
            )
            if read.node in nodes and is_fixed and not is_indexed:
                found.setdefault(module.text_of(read.node), []).append(read)
        return found

    def _is_output(self, value: Value) -> bool:
        items = containers.items_of(_gathered(value)) if value.kind in CONTAINERS else [value]
        return bool(items) and all(
            (made := _gathered(item)).op is Op.GATHER and made.node is self.call.node for item in items
        )

    def _check_nothing_else_moves(self) -> None:
        silent = {item.hook for item in self.hooks}
        inside = {node for statement in self.statements for node in ast.walk(statement)}
        for value in self.trace.values[self.call.time : self.hooks[0].backward.time + 1]:
            is_working_hook = value.op is Op.HOOK and value not in silent
            if value.node in inside and (is_working_hook or value.op in (Op.BACKWARD, Op.STEP, Op.ZERO_GRAD)):
                raise NoRepair("the same statement also does work that has to stay outside `forward`")
        if any(isinstance(statement, ast.Assign) for statement in self.statements):
            raise NoRepair("the hook's handle is kept, and each replica would have its own")

    def _inside(self, output: Value) -> str:
        """Code, in `forward`, for what an output or a container of outputs stands for."""
        if output.kind not in CONTAINERS:
            read = self.inner.get(_gathered(output))
            if read is None or read.block.loops() != self.call.block.loops():
                raise NoRepair(f"{quote(output)} has no name of its own inside `forward`")
            return self.model.text(read.node)
        pack = _gathered(output)
        items = containers.items_of(pack)
        reads = [self.inner.get(_gathered(item)) for item in items]
        loops = {
            read.block.node: read.block for read in reads if read and read.block.is_loop and read.frame is self.forward
        }
        if len(loops) == 1 and isinstance(loop := next(iter(loops)), ast.comprehension) and not loop.ifs:
            is_items = (
                isinstance(loop.iter, ast.Call)
                and isinstance(loop.iter.func, ast.Attribute)
                and loop.iter.func.attr == "items"
            )
            return self.model.text(loop.iter.func.value if is_items else loop.iter)  # type: ignore[attr-defined]
        if pack.keys is None:
            whole = self._returned_whole(items)
            if whole is None:
                raise NoRepair(f"the tensors in {quote(output)} are not at hand inside `forward`")
            return self.model.text(whole.node)
        texts = [self._inside(item) for item in pack.inputs]
        if pack.kind is Kind.DICT:
            return (
                "{"
                + ", ".join(f"{key!r}: {text}".replace("'", '"') for key, text in zip(pack.keys, texts, strict=True))
                + "}"
            )
        return f"[{', '.join(texts)}]"

    def _returned_whole(self, items: list[Value]) -> Value | None:
        """A list that `forward` returns as it is, so that only the gathering makes new tensors."""
        wanted = {read.base for item in items if (read := self.inner.get(_gathered(item)))}
        reads = [
            value
            for value in self.trace.values[: self.call.time]
            if value.op is Op.READ and value.frame is self.forward and value.kind in CONTAINERS
        ]
        return next(
            (read for read in reversed(reads) if {item.base for item in containers.items_of(read)} == wanted), None
        )

    def _anchor(self) -> ast.stmt:
        """The first statement of `forward` that packs the hooked tensors up."""
        reads = list(self.inner.values())
        last_made = max(read.base.time for read in reads)
        later = [read for read in reads if read.time > last_made]
        first = min(later or reads, key=lambda read: read.time)
        returns = [node for node in ast.walk(self.forward.node) if isinstance(node, ast.Return)]
        if any(
            read.block.loops() != self.call.block.loops() and not isinstance(read.block.node, ast.comprehension)
            for read in reads
        ) or len(later) < len(reads):
            return returns[-1]
        return first.statement

    def _guard(self) -> str:
        tensors = [self._inside(reads[0]) for reads in self.outputs.values() if reads[0].kind not in CONTAINERS]
        if (
            tensors
            and len(tensors) == len(self.outputs)
            and all(read.is_live and read.base.op is not Op.MERGE for read in self.inner.values())
        ):
            return f"{tensors[0]}.requires_grad"
        return f"{self.model.qualified('torch')}.is_grad_enabled()"

    def _is_self_contained(self) -> bool:
        """Whether the statements mean the same inside `forward`, and may run on each of its calls."""
        outputs = {node for reads in self.outputs.values() for read in reads for node in ast.walk(read.node)}
        nodes = [node for statement in self.statements for node in ast.walk(statement) if node not in outputs]
        bound = {
            last_name(node)
            for node in nodes
            if isinstance(node, ast.arg) or isinstance(getattr(node, "ctx", None), ast.Store)
        }
        free = {node.id for node in nodes if isinstance(node, ast.Name)} - bound
        module, caller = self.forward.module, self.call.frame
        taken = _locals(self.forward.node)
        shadowed = taken | (_locals(caller.node) if caller.enclosing else set())
        is_visible = all(
            name not in shadowed
            and (
                (module is caller.module and name in module.bindings)
                or (name in BUILTINS and name not in caller.module.bindings)
            )
            for name in free
        )
        loop_names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        calls = {
            frame.call
            for frame in self.trace.frames
            if frame.node is self.forward.node and frame.caller and not frame.caller.grad_off
        }
        return (
            is_visible
            and taken.isdisjoint(loop_names)
            and len(calls) == 1
            and all(item.hook.frame is caller for item in self.hooks)
        )

    def _lines(self, names: dict[str, str]) -> list[str]:
        scratch = Editor(self.call.module)
        for text, reads in self.outputs.items():
            for node in {read.node for read in reads} if names[text] != text else ():
                scratch.replace(node, names[text])
        return [line for statement in self.statements for line in scratch.lines(statement)]

    def _move_directly(self) -> None:
        anchor = self._anchor()
        step = self.model.indent_step(anchor)
        lines = self._lines({text: self._inside(reads[0]) for text, reads in self.outputs.items()})
        self.model.insert_before(anchor, [f"if {self._guard()}:", *(step + line for line in lines)])
        for statement in self.statements:
            self.caller.delete(statement, keep_comment=False)

    def _pass_as_callback(self, retained: list[SilentHook]) -> None:
        """The hooks use the caller's variables, so the caller hands `forward` a function that registers them."""
        caller, model, call = self.caller, self.model, self.call
        callback = model.fresh_name(caller.fresh_name("register_hooks", call.node), self.forward.node)
        names = {
            text: text if text.isidentifier() else caller.fresh_name(f"part_{index}", call.node)
            for index, text in enumerate(self.outputs, 1)
        }
        step = caller.indent_step(call.statement)
        body = self._lines(names)
        before = []
        if retained:
            kept = caller.fresh_name("replica_parts", call.node)
            parts = {
                text: reads[0]
                for text, reads in self.outputs.items()
                if any(self._is_retained(reads[0], item) for item in retained)
            }
            before = [f"{kept} = []", ""]
            body.append(f"{kept}.append({_flat({names[text]: read for text, read in parts.items()})})")
            self._copy_gradients_out(retained[0].backward, kept, _flat(parts), step)
        caller.insert_before(
            call.statement,
            [*before, f"def {callback}({', '.join(names.values())}):", *(step + line for line in body), ""],
        )
        caller.replace(call.node, syntax.rewrite_call(caller.text(call.node), keywords={callback: callback}))
        for statement in self.statements:
            caller.delete(statement, keep_comment=False)
        anchor = self._anchor()
        arguments = ", ".join(self._inside(reads[0]) for reads in self.outputs.values())
        model.insert_before(
            anchor,
            [f"if {callback} is not None and {self._guard()}:", f"{model.indent_step(anchor)}{callback}({arguments})"],
        )
        assert isinstance(self.forward.node, FunctionNode)
        model.add_parameter(self.forward.node, f"{callback}=None")

    @staticmethod
    def _is_retained(output: Value, hook: SilentHook) -> bool:
        return any(_gathered(item) is hook.gathered for item in containers.items_of(output) or [output])

    def _copy_gradients_out(self, backward: Value, kept: str, outputs: str, step: str) -> None:
        statement = timeline.statement_in(backward, self.call.frame)
        if statement is None:
            raise NoRepair("backward is called in another function than the one that asks for `.grad`")
        editor, torch = self.caller, self.caller.qualified("torch")
        output, parts, grads = (
            editor.fresh_name(name, self.call.node) for name in ("gathered", "per_replica", "grads")
        )
        editor.insert_after(
            statement,
            [
                f"for {output}, *{parts} in zip({outputs}, *{kept}):",
                f"{step}{parts}.sort(key={torch}.Tensor.get_device)",
                f"{step}{grads} = [t.grad.to({output}.device).flatten() for t in {parts}]",
                f"{step}{output}.grad = {torch}.cat({grads}).view_as({output})",
                f"{kept}.clear()",
            ],
        )


def _gathered(value: Value) -> Value:
    """The output as DataParallel gives it, for a model that is only wrapped under a condition."""
    return next((option for option in value.alternatives() if option.name == "gather"), value.base)


def _flat(outputs: dict[str, Value]) -> str:
    if len(outputs) == 1 and next(iter(outputs.values())).kind is Kind.LIST:
        return next(iter(outputs))
    parts = [
        f"*{text}.values()" if read.kind is Kind.DICT else f"*{text}" if read.kind in CONTAINERS else text
        for text, read in outputs.items()
    ]
    return f"[{', '.join(parts)}]"


def _locals(function: ast.AST) -> set[str]:
    nodes = list(ast.walk(function))
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return (
        stored
        | {node.arg for node in nodes if isinstance(node, ast.arg)}
        | {node.name for node in nodes[1:] if isinstance(node, FunctionNode)}
    )
