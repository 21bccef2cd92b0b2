"""What a capture gives: one program for each way through the model, and how to choose one."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import sympy
import torch

from truecast.capture.conditions import SizeExpression
from truecast.capture.frames import Line, Place
from truecast.ops.plugins import Call
from truecast.spec import Repair, Sizes

_FEW_ITERATIONS = 4


@dataclass(frozen=True)
class Fork:
    """A condition in the model's code, however often it runs."""

    line: Line | None
    condition: SizeExpression | None = None

    def __str__(self) -> str:
        subject = f"`{self.condition}`" if self.condition else "the condition"
        return subject + (f" at {Place(*self.line).short}" if self.line else "")

    @property
    def name(self) -> str:
        """Of its nodes in a file, which is not to tell of the model's source."""
        return f"fork_{zlib.crc32(str(self).encode()):08x}"


@dataclass(frozen=True)
class Decision:
    """A point at which Python asked whether something about the inputs was true."""

    outcome: bool
    place: Place | None
    condition: SizeExpression | None = None
    """None if it asked about values."""
    pins: SizeExpression | None = None
    """Set if it needed this size as a plain number; the condition is then "has that value"."""
    loops: tuple[str, ...] = ()
    """The loops that were running, outermost first."""
    follows_eager: bool = False
    is_check: bool = False
    """Its other side only raises an error, which the model does not catch."""

    @property
    def fork(self) -> Fork:
        return Fork(self.place.position if self.place else None, self.condition)


@dataclass(eq=False)
class Path:
    """The program's outputs are the model's, one predicate per value decision, then loop ends."""

    program: torch.export.ExportedProgram
    sizes: Sizes
    decisions: list[Decision]
    guards: Callable[[], list[SizeExpression]]
    """What PyTorch has assumed about the sizes so far. Probes show which of it matters."""
    tensor_sizes: Counter[SizeExpression]
    """How many tensors it computes of each size in bytes."""
    loop_lengths: set[SizeExpression]
    lines: set[Line]
    tests: set[tuple[Line, int]]
    """The conditional jumps that ran, with their offsets, if the model knew of the trace."""
    repairs: list[Repair]
    choices: set[Line]
    """The conditions on values that have both their sides in this program."""
    plugin_calls: list[Call]
    in_axes: Callable[[sympy.Basic], SizeExpression | None]
    """A size in the program, unless it depends on values or on nothing."""
    settled_by_weights: set[int] = field(default_factory=set)
    """The value decisions, by number, that do not depend on the input."""
    splits: list[Decision] = field(default_factory=list)
    """Those that lead to it in the file, though the model's code does not ask them."""

    @property
    def has_loops(self) -> bool:
        return any(repair.kind == "loop" for repair in self.repairs)

    @property
    def has_markers(self) -> bool:
        return self.has_loops or bool(self.choices)

    @property
    def blind_spots(self) -> list[SizeExpression]:
        """Conditions on which the trace does not depend, though the eager model may.

        It may turn where a slice starts to cut, or in a later iteration of a loop.
        """
        found = {each for size in self.tensor_sizes for each in size.hinges(self.sizes)}
        found |= {SizeExpression(each.expression <= _FEW_ITERATIONS) for each in self.loop_lengths}
        return sorted((each for each in found if each.axes), key=str)

    def largest_tensor(self, sizes: Sizes) -> int:
        return max((size.at(sizes) or 0 for size in self.tensor_sizes), default=0)

    def bytes_computed(self, sizes: Sizes) -> int:
        return 1 + sum(count * (size.at(sizes) or 0) for size, count in self.tensor_sizes.items())

    def takes(self, sizes: Sizes) -> bool:
        route = (*self.splits, *self.decisions)
        return all(each.condition.holds(sizes) == each.outcome for each in route if each.condition)


@dataclass(frozen=True)
class Branch:
    decision: Decision
    number: int
    """How many value decisions come before it."""
    if_true: Branch | Path
    if_false: Branch | Path


def leaves(tree: Branch | Path) -> Iterator[Path]:
    if isinstance(tree, Path):
        yield tree
    else:
        yield from (*leaves(tree.if_true), *leaves(tree.if_false))


@dataclass(frozen=True)
class Capture:
    root: Branch | Path
    paths: Sequence[Path]
    branches: Sequence[Branch]
    repairs: Sequence[Repair]
    knows_of_trace: bool
    """The model could tell, so its eager form may differ from the one traced."""

    @property
    def forks(self) -> set[Fork]:
        chosen = {Fork(line) for path in self.paths for line in path.choices}
        return chosen | {branch.decision.fork for branch in self.branches}

    @property
    def has_one_graph(self) -> bool:
        """No branch or loop is in it."""
        return isinstance(self.root, Path) and not self.root.has_markers
