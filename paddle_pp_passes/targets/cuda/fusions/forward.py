"""Fusing forward ops, before differentiation gives the fused kernels their own grad ops."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import ClassVar

from paddle_pp_passes.analysis.patterns import attention as attention_patterns
from paddle_pp_passes.analysis.patterns import layers as layer_patterns
from paddle_pp_passes.analysis.patterns.constants import Constants
from paddle_pp_passes.analysis.patterns.matching import only_reader
from paddle_pp_passes.analysis.patterns.outcomes import Outcome, Outcomes
from paddle_pp_passes.analysis.patterns.sizes import Sizes
from paddle_pp_passes.ir import labels, ops
from paddle_pp_passes.ir.traits.table import current_name
from paddle_pp_passes.ir.unit import Fact, Unit
from paddle_pp_passes.ir.values import Operation, Program, Value, dtype_name
from paddle_pp_passes.options import Fusions, MixedPrecision
from paddle_pp_passes.passes.base import Pass, register_pass
from paddle_pp_passes.passes.graph.rewriting import Rewrite, apply_rewrites
from paddle_pp_passes.targets.cuda.fusions import attention, layers

_AMPERE = 8.0


@register_pass
class FuseForward(Pass):
    """Attention, RMS norm, SwiGLU and rotary embedding each become one op."""

    name: ClassVar[str] = "pp_fuse_forward"
    requires = (Fact.MODEL, Fact.ROLES)
    provides = (Fact.FUSED_FORWARD,)
    conflicts = (Fact.GRADIENTS, Fact.STAGES)
    _takes_folded = True

    flash_attention: bool = True
    fusions: Fusions = Fusions()
    mix_precision: MixedPrecision | None = None
    """That which will follow."""
    compute_capability: float | None = None
    """By default that of the unit's hardware."""

    def run(self, unit: Unit) -> None:
        described = unit.hardware.compute_capability if unit.hardware else None
        finder = _Finder(unit.program, self, self.compute_capability or described or _AMPERE)
        for op in ops.ops_of(unit.program):
            finder.visit(op)
        unit.results[self.name] = finder.outcomes
        apply_rewrites(unit.program, finder.rewrites)


class _Finder:
    """Collects the rewrites, and leaves the program as it is."""

    def __init__(self, program: Program, options: FuseForward, capability: float) -> None:
        self.rewrites: list[Rewrite] = []
        self.outcomes = Outcomes()
        self._options, self._capability = options, capability
        precision = options.mix_precision
        wide = set(map(current_name, precision.custom_black_list if precision else ()))
        is_narrowed = wide.isdisjoint({"matmul", "flash_attn"})
        self._product_dtype = precision.dtype if precision and is_narrowed else None
        self._constants, self._sizes = Constants(), Sizes(program)
        self._flash, self._rotary = attention.Flash(self._constants, self._sizes), layers.Rotary()
        self._visitors: dict[str, Callable[[Operation], None]] = {
            "pd_op.softmax": self._softmax,
            f"pd_op.{attention_patterns.CAUSAL_SOFTMAX}": self._softmax,
            "pd_op.rsqrt": self._root,
            "pd_op.sqrt": self._root,
            "pd_op.fused_rms_norm_ext": self._older_rms_norm,
            "pd_op.silu": self._silu,
            "pd_op.swish": self._silu,
            "pd_op.concat": self._concat,
            "pd_op.dropout": self._dropout,
        }

    def visit(self, op: Operation) -> None:
        if visitor := self._visitors.get(op.name()):
            visitor(op)
        elif op.num_regions():
            for inner in (each for each in ops.nested_ops(op) if each.name() == "pd_op.softmax"):
                if attention_patterns.find_scores(inner, self._constants, self._sizes):
                    self._note("flash attention", op, "it is inside a branch, a loop or a PyLayer")

    def _note(self, fusion: str, op: Operation, obstacle: str | None) -> bool:
        """Returns whether to fuse."""
        if not getattr(self._options.fusions, fusion.lower().replace(" ", "_"), True):
            obstacle = "it is turned off"
        self.outcomes.append(Outcome(fusion, labels.layer(op), obstacle))
        return obstacle is None

    def _softmax(self, op: Operation) -> None:
        scores = attention_patterns.find_scores(op, self._constants, self._sizes)
        if scores is None:
            return
        dtype = self._product_dtype or dtype_name(scores.product.result(0).dtype)
        found = attention_patterns.find_attention(op, scores, self._constants, self._sizes)
        if isinstance(found, str):
            self._note("flash attention", op, found)
        elif self._note("flash attention", op, self._flash_obstacle(found, dtype)):
            self._flash.prepare(found)
            self.rewrites.append(
                Rewrite(found.result.value, partial(self._flash.insert, found), op)
            )
            return
        is_apart = scores.is_causal and scores.masks
        if is_apart and self._note(
            "causal softmax", op, attention.causal_softmax_obstacle(scores, dtype)
        ):
            insert = partial(attention.insert_causal_softmax, scores)
            self.rewrites.append(Rewrite(op.result(0), insert, op))

    def _flash_obstacle(self, found: attention_patterns.Attention, dtype: str) -> str | None:
        if not self._options.flash_attention:
            return "it is turned off"
        return attention.flash_obstacle(found, dtype, self._capability, self._constants)

    def _root(self, op: Operation) -> None:
        if norm := layer_patterns.find_rms_norm(op, self._constants):
            self._rms_norm(norm, op)

    def _older_rms_norm(self, op: Operation) -> None:
        """That kernel has no float16, so mixed precision would leave it wide."""
        (x, weight), (result, statistics) = op.operands_source(), op.results()
        if statistics.use_empty():
            self._rms_norm(layer_patterns.RMSNorm(result, x, weight, op.attrs()["epsilon"]), op)

    def _rms_norm(self, norm: layer_patterns.RMSNorm, op: Operation) -> None:
        obstacle = _float64_obstacle(norm.result)
        if not 0 <= norm.epsilon <= 1e-3:
            obstacle = f"its epsilon, {norm.epsilon:g}, is not between 0 and 0.001"
        if self._note("RMS norm", op, obstacle):
            self.rewrites.append(Rewrite(norm.result, partial(layers.insert_rms_norm, norm), op))

    def _silu(self, op: Operation) -> None:
        found = layer_patterns.find_swiglu(op, self._sizes)
        if found and self._note("SwiGLU", op, None):
            self.rewrites.append(Rewrite(found.result, partial(layers.insert_swiglu, found), op))

    def _concat(self, op: Operation) -> None:
        found = layer_patterns.find_rotation(op, self._constants, self._sizes)
        obstacle = found and (_float64_obstacle(found.result) or layers.rotation_obstacle(found))
        if found and self._note("rotary embedding", op, obstacle or None):
            self.rewrites.append(Rewrite(found.result, partial(self._rotary.insert, found), op))

    def _dropout(self, op: Operation) -> None:
        if not op.attrs()["is_test"] and only_reader(op.result(0), "add"):
            obstacle = "the kernel takes its seed on the GPU, and stops the host to read it back"
            self._note("dropout with residual", op, obstacle)


def _float64_obstacle(result: Value) -> str | None:
    is_double = dtype_name(result.dtype) == "float64"
    return "it is computed in float64, and the kernel rounds to float32" if is_double else None
