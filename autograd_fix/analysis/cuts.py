"""Graph cuts that are mistakes: they leave a loss or a term dead, or leave a model with no gradient at all."""

from __future__ import annotations

from dataclasses import dataclass, field

from autograd_fix.analysis import facts, layers, optimizers, terms, timeline
from autograd_fix.analysis.liveness import Liveness, is_loss_call
from autograd_fix.analysis.revival import CARRIERS, Cause, Revival, Reviver, is_additive, lost_at
from autograd_fix.analysis.sinks import Certainty, Sink, sinks
from autograd_fix.analysis.trace import Trace, reachable
from autograd_fix.analysis.values import CONTAINERS, Grad, Kind, Op, Value


@dataclass(eq=False)
class CutPath:
    """All the cuts between where a gradient starts and one sink that have to go together."""

    sink: Sink
    cause: Cause
    whole: bool = False  # the whole loss is dead, not only a term or a model
    region: dict[Value, None] = field(default_factory=dict)  # the dead values that a repair brings back
    first_cuts: list[Value] = field(default_factory=list)
    lost: list[Value] = field(default_factory=list)  # the values where the lost gradient starts
    onward: dict[Value, None] = field(default_factory=dict)  # the live values from the region to the sink

    @property
    def is_reused(self) -> bool:
        """Whether a graph through the cut would be backpropagated more than once."""
        is_freed = self.sink.at.op is Op.BACKWARD and not timeline.retains_graph(self.sink.at)
        return is_freed and all(_repeats_without(self.sink, cut) for cut in self.first_cuts)

    def absorb(self, other: CutPath) -> None:
        self.cause, self.whole = max(self.cause, other.cause), self.whole or other.whole
        self.region |= other.region
        self.onward |= other.onward
        self.first_cuts += other.first_cuts
        self.lost += other.lost

    @property
    def cuts(self) -> list[Value]:
        """One conversion for each place in the code, in the order in which they run."""
        ordered = sorted((value for value in self.region if value.op is Op.CUT), key=lambda value: value.time)
        return list({value.node: value for value in reversed(ordered)}.values())[::-1]

    @property
    def is_rewrap(self) -> bool:
        """Whether the mistake is to build a new tensor, rather than to turn a loss into a number."""
        names = {cut.name for cut in self.cuts}
        if names & {"item", "float"} or ("tolist" in names and self.whole and any(cut.scalar for cut in self.cuts)):
            return False
        return any(cut.library in ("torch", "numpy", "math") or cut.name == "numpy" for cut in self.cuts) or any(
            value.op is Op.FLAG for value in self.region
        )


def cut_paths(trace: Trace) -> list[CutPath]:
    ends = trace.shared(sinks)
    if not any(sink.loss.severed for sink in ends):
        return []
    finder = _Finder(trace, ends)
    paths: list[CutPath] = []
    by_node: dict[object, CutPath] = {}
    for sink in ends:
        for path in finder.paths_to(sink) if sink.loss.severed else ():
            nodes = [value.node for value in path.region if value.op in (Op.CUT, Op.FLAG, Op.DISCRETE)]
            nodes += [cut.block.grad_off.node for cut in path.first_cuts if cut.block.grad_off]
            same = list(dict.fromkeys(by_node[node] for node in nodes if node in by_node))
            if not same:
                paths.append(path)
            kept = same[0] if same else path
            for other in [*same[1:], path] if same else ():
                kept.absorb(other)
            if len(same) > 1:
                paths = [other for other in paths if other not in same[1:]]
                by_node = {node: kept if other in same else other for node, other in by_node.items()}
            by_node.update(dict.fromkeys(nodes, kept))
    return paths


class _Finder:
    def __init__(self, trace: Trace, ends: list[Sink]) -> None:
        self.trace, self.ends = trace, ends
        self.liveness = trace.shared(Liveness)
        self.trained = self.liveness.sources(*(sink.loss for sink in ends))
        self.terms = {sink: terms.split(sink.loss, self.liveness) for sink in ends}
        self.summed_in: dict[Value, list[Sink]] = {}
        for sink, split in self.terms.items():
            for value in split.sums:
                self.summed_in.setdefault(value.base, []).append(sink)

    def paths_to(self, sink: Sink) -> list[CutPath]:
        whole = self.liveness.level(sink.loss) < Grad.UNKNOWN or (
            sink.loss.leaf and not self.liveness.is_live(sink.loss)
        )
        reviver = Reviver(self.liveness, self.trained, lenient=whole and sink.certainty is Certainty.BACKWARD)
        found = self._dead_terms(sink, reviver, whole) if sink.certainty > Certainty.OUTPUT else []
        region = {value for path in found for value in path.region}
        graph = reachable([sink.loss], lambda value: lost_at(value) if value in region else _gradient_inputs(value))
        sums = self.terms[sink].sums
        for path in found:
            path.onward = reachable(
                path.region, lambda value: [user for user in self.trace.users(value) if value in sums.get(user, ())]
            )
        for path in self._orphans(sink, reviver, graph, region, found):
            self._extend(path, region)
            on_one_path = next((other for other in found if not path.onward.keys().isdisjoint(other.region)), None)
            if on_one_path:
                on_one_path.absorb(path)
            else:
                found.append(path)
        for path in found:
            path.onward = {value: None for value in path.onward if value not in path.region}
        return found

    def _extend(self, path: CutPath, revived: set[Value]) -> None:
        """Follow a re-wrap forward to the sink, through each later run of the same code too."""
        nodes = {value.node for value in (*path.region, *revived) if value.op is Op.CUT}

        def inputs(value: Value) -> tuple[Value, ...]:
            is_removed = value in revived or (value.op is Op.CUT and value.node in nodes)
            return lost_at(value) if is_removed else _gradient_inputs(value)

        graph = reachable([path.sink.loss], inputs)
        own = {value.node for value in path.region if value.op is Op.CUT}
        starts = [*path.region, *(value for value in graph if value.op is Op.CUT and value.node in own)]
        path.onward = reachable(
            starts, lambda value: [user for user in self.trace.users(value) if user in graph and value in inputs(user)]
        )
        path.region |= {value: None for value in path.onward if not self.liveness.is_live(value)}

    def _dead_terms(self, sink: Sink, reviver: Reviver, whole: bool) -> list[CutPath]:
        split = self.terms[sink]
        revivals = [revival for term in split.dead if (revival := reviver.revive(term))]
        if not whole and any(self._passes_straight_through(revival, sink) for revival in revivals):
            return []
        paths = []
        for revival in revivals:
            if self._is_stale(revival, sink, whole) or (not whole and self._is_meant(revival, sink)):
                continue
            if sink.certainty is Certainty.NAMED and revival.cause > Cause.DETACH:
                continue
            if not whole and revival.cause is Cause.NO_GRAD and reviver.is_fixed(revival):
                continue
            path = self._path(sink, revival)
            path.whole = whole
            self._add_terms_inside(path, reviver)
            paths.append(path)
        return paths

    def _add_terms_inside(self, path: CutPath, reviver: Reviver) -> None:
        """The value under a cut may be live and yet have dead terms of its own."""
        for cut in path.first_cuts:  # grows as it is walked
            if cut.op is Op.CUT and cut.inputs[0].severed and (cut.scalar or cut.inputs[0].kind in CONTAINERS):
                for term in terms.split(cut.inputs[0], self.liveness).dead:
                    revival = None if term in path.region else reviver.revive(term)
                    if revival and revival.cause is Cause.ACCIDENT:
                        path.absorb(self._path(path.sink, revival))

    def _path(self, sink: Sink, revival: Revival) -> CutPath:
        first_cuts = revival.first_cuts()
        graph = self.liveness.graph(*(value for cut in first_cuts for value in lost_at(cut)))
        lost = sorted([*graph, *(cut for cut in first_cuts if cut.op is Op.CALL)], key=lambda value: value.time)
        starts = [value for value in lost if _starts_a_gradient(value)]
        region = dict.fromkeys(step.value for step in revival.walk())
        # `p / norm(p)` needs both uses of `p`, though only one was needed to give a gradient.
        fed = reachable(
            region,
            lambda value: [
                user for user in self.trace.users(value) if value in user.flows and not self.liveness.is_live(user)
            ],
        )
        region = reachable(region, lambda value: [source for source in value.flows if source in fed])
        return CutPath(sink, revival.cause, False, region, first_cuts, starts)

    def _passes_straight_through(self, revival: Revival, sink: Sink) -> bool:
        """`x + (y - x).detach()`: what is cut is also added, live, to the same sum."""
        cut_addends = (
            value for cut in revival.first_cuts() if _is_a_conversion(cut) for value in terms.addends(cut.inputs[0])
        )
        return any(value.is_live and sink in self.summed_in.get(value, ()) for value in cut_addends)

    def _is_meant(self, revival: Revival, sink: Sink) -> bool:
        cuts = revival.first_cuts()
        if all(_is_a_conversion(cut) and self.summed_in.get(cut.inputs[0].base) for cut in cuts):
            return True  # it gives its gradient through another backward call
        if sink.at.name == "grad" and revival.cause is not Cause.ACCIDENT:
            return True
        # A shift that keeps `exp` in range is taken out in the live term, and added back as a constant.
        sums = self.terms[sink].sums
        is_linear = all(is_additive(step.value) or step.starts for step in revival.walk())
        subtractions = [user for cut in cuts for user in self.trace.consumers(cut) if user.name == "sub"]
        return is_linear and any(user not in sums and self.liveness.is_live(user) for user in subtractions)

    def _is_stale(self, revival: Revival, sink: Sink, whole: bool) -> bool:
        """Whether the cut value was made for an earlier step, or once for many: its graph cannot be used again."""
        passes = {block.node: block for block in sink.at.block.loops()}
        for cut in revival.first_cuts():
            own = {block.node: block for block in cut.block.loops()}
            if any(frame.name == "__init__" for frame in cut.frame.stack()) and sink.at.frame.name != "__init__":
                return True
            if any(own[node] is not passes[node] for node in own.keys() & passes.keys()):
                return True
            if not whole and sink.at.op is Op.BACKWARD and _repeats_without(sink, cut):
                return True
        return False

    def _orphans(
        self, sink: Sink, reviver: Reviver, graph: dict[Value, None], region: set[Value], found: list[CutPath]
    ) -> list[CutPath]:
        """Re-wraps in the middle of a computation that goes on to train something else."""
        restored = self.liveness.sources(*(lost for path in found for cut in path.first_cuts for lost in lost_at(cut)))
        paths = []
        for wrap in graph:
            is_wrap = wrap.op is Op.CUT and wrap.library == "torch" and wrap.severed and wrap not in region
            if not is_wrap or self.liveness.is_live(wrap) or wrap.block.grad_off:
                continue
            revival = reviver.revive(wrap, as_term=False)
            if revival and revival.cause <= Cause.DETACH and not self._is_stale(revival, sink, False):
                path = self._path(sink, revival)
                if self._is_an_accident(wrap, path, self.trained | restored):
                    paths.append(path)
        return paths

    def _is_an_accident(self, wrap: Value, path: CutPath, trained: set[Value]) -> bool:
        sources = self.liveness.sources(*(value for cut in path.first_cuts for value in lost_at(cut)))
        sources = {source for source in sources if not optimizers.is_held_fixed(self.trace, source)}
        is_explicit = any(cut.name in facts.DELIBERATE_CUTS or cut.name in ("item", "tolist") for cut in path.cuts)
        is_flagged = wrap.leaf or any(user.op is Op.FLAG and user.ref is True for user in self.trace.consumers(wrap))
        orphans = sources - trained
        if not orphans:
            # The same loss trains the source by another path, so its output was hardly meant to reach a model cut.
            is_an_input = any(user.op is Op.CALL and user.ref is not None for user in self.trace.consumers(wrap))
            is_shared = (
                is_an_input
                and wrap.inputs[0].kind is not Kind.ARRAY
                and sources <= self.liveness.sources(path.sink.loss)
            )
            return bool(sources) and not is_explicit and (is_flagged or (is_shared and path.sink.at.op is Op.BACKWARD))
        if is_explicit and not is_flagged:
            path.cause = Cause.DETACH if any(cut.name in facts.DELIBERATE_CUTS for cut in path.cuts) else path.cause
        steps = [step for step in self.trace.all(Op.STEP) if step.time > path.sink.time]
        later = [sink.time for sink in self.ends if sink.time > path.sink.time]
        held = [
            optimizers.held_by(self.trace, step.inputs[0])
            for step in steps
            if step is steps[0] or not later or step.time < later[0]
        ]
        if held and all(parts is not None for parts in held):
            return any(parts and not orphans.isdisjoint(parts) for parts in held)
        if is_flagged:
            return True
        if any(cut.name in facts.DELIBERATE_CUTS for cut in path.cuts) and not any(
            cut.name in ("numpy", "tolist") for cut in path.cuts
        ):
            return False
        owners = [frame.receiver for frame in wrap.frame.stack() if frame.name == "forward" and frame.receiver]
        if any(layers.is_module(owner) and orphans & optimizers.parts_of(self.trace, owner) for owner in owners):
            return path.sink.certainty is Certainty.BACKWARD or _is_dense(path)
        return path.sink.certainty > Certainty.OUTPUT and not is_explicit


def _gradient_inputs(value: Value) -> tuple[Value, ...]:
    """The inputs that are meant to get a gradient: not a loss's target."""
    if value.block.grad_off and value.op not in CARRIERS:
        return ()
    return (
        value.flows[:1] if is_loss_call(value) and value.flows and value.flows[0].grad >= Grad.UNKNOWN else value.flows
    )


def _is_a_conversion(cut: Value) -> bool:
    """Whether the result has the operand's value."""
    return cut.op is Op.CUT and cut.name != "autograd.grad"


def _is_dense(path: CutPath) -> bool:
    """Without a backward call in sight, only activations count: a model may well make a float of a count."""
    return all(value.kind is not Kind.NUMBER or not value.severed for value in path.region) and any(
        value.grad is Grad.LIVE for cut in path.first_cuts for value in lost_at(cut)
    )


def _repeats_without(sink: Sink, cut: Value) -> bool:
    own = {block.node for block in cut.block.loops()}
    return any(block.node not in own for block in sink.at.block.loops())


def _starts_a_gradient(value: Value) -> bool:
    if value.op is Op.CALL:
        return value.ref is not None
    return value.op is Op.PARAMETERS or (value.op in (Op.FRESH, Op.CUT, Op.FLAG, Op.OUTSIDE) and value.is_live)
