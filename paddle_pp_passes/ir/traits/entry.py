"""The columns of the op table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from paddle_pp_passes.ir.traits.call import SizedOp
from paddle_pp_passes.ir.values import Operation, TensorType, Value


class Family(Enum):
    OTHER = auto()
    CONSTANT = auto()
    """Fills a tensor with one value."""
    ELEMENTWISE = auto()
    """Each element of the result follows from that element of the broadcast operands."""
    RESHAPE = auto()
    """Keeps the elements in their order."""
    LOOKUP = auto()
    """Reads only as much of its table as it writes."""
    MATMUL = auto()
    CONVOLUTION = auto()
    SOFTMAX = auto()
    ATTENTION = auto()
    SELECTION = auto()
    """Keeps some of its operand's elements, so that its results' sizes depend on the data."""
    COLLECTIVE = auto()
    TRANSFER = auto()


class Precision(Enum):
    """The dtype that an op computes in under mixed precision."""

    WIDE = auto()
    NARROW = auto()
    FOLLOWS = auto()
    """Narrow if an operand is."""
    ANY = auto()
    """It takes its operand as it comes."""


class InPlace(NamedTuple):
    """Paddle's executor puts result 0 in this operand's buffer, if nothing reads that later."""

    operand: int | str = 0
    any_size: bool = False
    """The executor does not compare their sizes."""
    trusts_free_axes: bool = False
    """It takes free axes for equal. Otherwise it trusts only a leading one."""


CountRule = Callable[[SizedOp], float]
Extent = int | tuple[Value, int]
"""A number, or an axis of a value."""
ShapeRule = Callable[[Operation], Mapping[int, Value | Sequence[Extent]]]
"""By result: a value that has its shape, or its sizes."""


@dataclass(frozen=True, kw_only=True)
class OpTraits:
    """What an op is. One entry serves an op, its in-place form and its grad op.

    The defaults describe a listed op that only computes its results, on the device.
    """

    family: Family = Family.OTHER

    is_gpu_only: bool = False
    """A CPU build lacks its kernel or that of its grad op, and so refuses to build those."""

    # Effects.
    is_repeatable: bool = True
    """Running it again gives the same results, unless it draws random numbers."""
    is_random: bool = False
    is_fixed: Callable[[Operation], bool] | None = None
    """Whether this use of a random op has a given seed, or draws nothing."""
    has_side_effect: bool = False
    """It stays even if nothing uses its results. From Paddle's definition."""

    # The host's part, on a device with memory of its own.
    host_operands: frozenset[str] = frozenset()
    """Those that the host reads, waiting for the device if they are there. Paddle's tensor
    attributes are added from its definition."""
    host_results: frozenset[str] = frozenset()
    """Those that are made in host memory."""
    drains: bool = False
    """The host always waits for the device."""

    # Time.
    flops: CountRule | None = None
    """Of the op or its grad op. Element-wise arithmetic is left out: its bytes take longer."""
    launches: CountRule | None = None
    """For an op that runs several kernels, one after the other: how many."""
    separates_gradients: bool = False
    """The grad op computes each operand's gradient by itself. Others, the norms' among them, would
    do most of their work twice if the backward split them."""
    scatters: str | None = None
    """The operand that its in-place form adds into a table, of which it touches no more."""
    variant: Callable[[Operation], str | None] | None = None
    """Names the kernel's path where that decides its speed."""

    # Memory.
    in_place: InPlace | None = None
    grad_in_place: InPlace | None = None
    accumulates_into: int | None = None
    """The operand that result 0 overwrites, though Paddle does not declare the op in place."""
    hides_aliases: bool = False
    """The executor does not see that the in-place form's results share its operands' buffers."""
    scratch: CountRule | None = None
    """The most that the kernel holds beyond its operands and results, in elements of the first
    operand's dtype. Each rule restates a kernel of Paddle 3.3."""
    grad_scratch: CountRule | None = None
    allocated: Callable[[SizedOp, Value], TensorType | None] | None = None
    """For a result whose declared type is not what the kernel allocates."""
    result_shapes: ShapeRule | None = None
    """For an op that `ir/sizes` cannot have Paddle build, as on a CPU that lacks its kernel."""

    # Mixed precision.
    precision: Precision = Precision.WIDE
    float32_in_half: frozenset[str] = frozenset()
    """The operands and results that the half-precision kernel has in float32."""
    legacy_names: tuple[str, ...] = ()
    """Its names in Paddle's legacy IR, which job files use."""

    # Filled in by the table.
    stem: str = field(default="", compare=False)
    """The entry's name: `add` for `pd_op.add_` and `pd_op.add_grad`."""
    is_grad: bool = False

    @property
    def is_product(self) -> bool:
        return self.family in (Family.MATMUL, Family.CONVOLUTION)


Entries = list[tuple[str, OpTraits]]


def each(names: str | Iterable[str], traits: OpTraits) -> Entries:
    """The same entry for several ops; a string has their names between spaces."""
    return [(name, traits) for name in (names.split() if isinstance(names, str) else names)]


def like_first_operand(op: Operation) -> dict[int, Value]:
    return {0: op.operand_source(0)}
