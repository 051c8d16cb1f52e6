"""Every option of a pipeline, with its key in a job file. Needs no Paddle."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import pydantic
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    WrapValidator,
)

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.schedule.ops import Policy
from paddle_pp_passes.units import parse_bytes


def _whole_number(value: Any) -> Any:
    """Let `5e5` stand for 500000."""
    try:
        return float(value) if isinstance(value, str) and "e" in value.lower() else value
    except ValueError:
        return value


def any_case(*names: str) -> BeforeValidator:
    spelling = {name.lower(): name for name in names}
    return BeforeValidator(lambda value: spelling.get(str(value).strip().lower(), value))


def _one_error(expected: str) -> WrapValidator:
    """For a union, which has an error for each of its members."""

    def validate(value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except pydantic.ValidationError:
            raise ValueError(f"Input should be {expected}") from None

    return WrapValidator(validate)


Integer = Annotated[int, BeforeValidator(_whole_number), Field(lt=2**63)]
Count = Annotated[Integer, Field(gt=0)]
Index = Annotated[Integer, Field(ge=0)]
Bytes = Annotated[int, BeforeValidator(parse_bytes)]
Text = Annotated[str, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]
Budget = Annotated[
    int | Literal["least"], BeforeValidator(lambda v: v if v == "least" else parse_bytes(v))
]
Names = tuple[str, ...]
Granularity = Literal["full", "full_attn", "core_attn"]
Exchange = Literal["auto", "keys", "heads"]
_Offloadable = Annotated[Literal["activations", "optimizer"], any_case("activations", "optimizer")]
Offloaded = Annotated[
    tuple[_Offloadable, ...],
    # True becomes an item, so that its error names the choices.
    BeforeValidator(lambda v: [v] if v and isinstance(v, (str, bool)) else v or ()),
    AfterValidator(lambda names: tuple(sorted(set(names)))),
]
TensorStyle = Literal["column", "row", "whole"]
DEFAULT_BUCKET_BYTES = 32 * 2**20

_Model = TypeVar("_Model", bound=pydantic.BaseModel)


class Key(NamedTuple):
    """Makes an option a key of a job file's `section`. The rest says what differs there."""

    section: str
    name: str | None = None
    kind: Any = None
    default: Any = None


_PRECISION, _SHARDING = Key("Engine.mix_precision"), Key("Distributed.sharding")
_DISTRIBUTED, _PIPELINE = Key("Distributed"), Key("Distributed.pipeline")
_Replicas = Annotated[Count, Field(le=2**17)]
_Auto = Annotated[Literal["auto"], any_case("auto")]
_Recompute = Annotated[
    bool | _Auto | Names, _one_error("true, false, 'auto' or a list of sublayers' names")
]
_Seconds = Annotated[float, Field(gt=0, le=1e6)]
_Layers = tuple[Annotated[Index | str, Field(union_mode="left_to_right")], ...]


class Options(pydantic.BaseModel):
    """Base of typed, immutable option sets that refuse unknown names."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)


class MixedPrecision(Options):
    """Compute in `dtype`; the model's own dtype serves for master weights and accumulation."""

    dtype: Annotated[Literal["bfloat16", "float16", "float32"], _PRECISION] = "bfloat16"
    init_loss_scaling: Annotated[PositiveFloat, _PRECISION._replace(name="scale_loss")] = 32768.0
    use_dynamic_loss_scaling: Annotated[bool, _PRECISION] = True
    incr_every_n_steps: Annotated[Count, _PRECISION] = 1000
    incr_ratio: float = Field(2.0, gt=1)
    decr_ratio: float = Field(0.5, gt=0, lt=1)
    custom_white_list: Annotated[Names, _PRECISION] = ()
    custom_black_list: Annotated[Names, _PRECISION] = ()


class Fusions(Options):
    """Which of a GPU's fused kernels to use; docs/fusions.md describes each."""

    weight_gradient: bool = True
    bias: bool = True
    rms_norm: bool = True
    swiglu: bool = True
    rotary_embedding: bool = True
    causal_softmax: bool = True
    flash_attention_3: bool = True
    packed_products: bool | None = None
    """By default where the cost model finds it faster."""
    head_pieces: Count | None = None
    """By default as many as the logits are large enough for. With 1 they stay whole."""


class PipelineOptions(Options):
    """The keyword arguments of `Pipeline`; docs/python-api.md describes each."""

    pp_degree: Annotated[Count, _DISTRIBUTED] = 1
    dp_degree: Annotated[_Replicas, _DISTRIBUTED] = 1
    mp_degree: Annotated[Count, _DISTRIBUTED] = 1
    cp_degree: Annotated[Count, _DISTRIBUTED] = 1
    cp_exchange: Annotated[Exchange, _DISTRIBUTED] = "auto"
    ep_degree: Annotated[Count, _DISTRIBUTED] = 1
    expert_imbalance: Annotated[Annotated[float, Field(ge=1, le=2**17)], _DISTRIBUTED] = 1.0
    vpp_degree: Annotated[Count | None, Key("Model", "virtual_pp_degree")] = None
    schedule_mode: Annotated[Text, _PIPELINE] = "auto"
    accumulate_steps: Count = 1
    split_points: Annotated[Names | None, _PIPELINE] = None
    tensor_parallel: dict[str, TensorStyle] | None = None
    sequence_parallel: Annotated[bool, Key("Model")] = False

    sharding_stage: Annotated[Index, Field(le=3), _SHARDING._replace(default=1)] = 0
    sharding_degree: Annotated[_Replicas | None, _SHARDING._replace(default=1)] = None
    gather_policy: Annotated[Policy, _SHARDING] = "prefetch"
    gather_budget: Annotated[Budget | None, _SHARDING] = None
    max_memory_size: Annotated[Bytes, Key("Distributed.fuse_all_reduce")] = DEFAULT_BUCKET_BYTES
    memory_limit: Annotated[Bytes | None, _PIPELINE] = None

    recompute: Annotated[_Recompute, Key("Model", "use_recompute")] = False
    recompute_granularity: Annotated[Granularity, Key("Model")] = "full"
    no_recompute_layers: Annotated[tuple[Index | str, ...], Key("Model", kind=_Layers)] = ()
    offload: Annotated[Offloaded, _DISTRIBUTED] = ()
    mix_precision: MixedPrecision | None = None
    fused_kernels: Annotated[bool | Fusions, Field(union_mode="left_to_right"), Key("Model")] = True
    flash_attention: Annotated[bool, Key("Model", "use_flash_attn")] = True

    device: Annotated[Literal["cpu", "gpu"], any_case("cpu", "gpu"), Key("Global")] = "cpu"
    hardware: Annotated[Text | None, Key("Global")] = None
    stream_sync: Annotated[Literal["events", "explicit"], _PIPELINE] = "events"
    seed: Annotated[NonNegativeInt | None, Key("Global", kind=Index, default=1024)] = None
    timeout: Annotated[PositiveFloat, Key("Distributed", kind=_Seconds)] = 600.0
    record_times: bool = False

    @property
    def world_size(self) -> int:
        return self.pp_degree * self.sharers * self.mp_degree

    @property
    def sharers(self) -> int:
        """How many ranks have the same weights."""
        return self.dp_degree * self.cp_degree

    def product_of(self, *degrees: str) -> tuple[str, str]:
        """For a message: their names, and their values. `cp_degree` is named only if it is set."""
        shown = [name for name in degrees if name != "cp_degree" or self.cp_degree > 1]
        return " × ".join(shown), " × ".join(str(getattr(self, name)) for name in shown)

    @property
    def fusions(self) -> Fusions:
        if isinstance(self.fused_kernels, Fusions):
            return self.fused_kernels
        none: dict[str, Any] = dict.fromkeys(Fusions.model_fields, False) | {"head_pieces": 1}
        return Fusions(**({} if self.fused_kernels else none))

    @property
    def effective_sharding_stage(self) -> int:
        """0 where a sharding group would have one member."""
        return self.sharding_stage if (self.sharding_degree or self.sharers) > 1 else 0

    @pydantic.model_validator(mode="after")
    def _check_sharding_degree(self) -> PipelineOptions:
        if self.sharding_degree and self.sharers % self.sharding_degree:
            names, _ = self.product_of("dp_degree", "cp_degree")
            raise ValueError(
                f"sharding_degree {self.sharding_degree} does not divide {names} {self.sharers}"
            )
        return self

    @pydantic.model_validator(mode="after")
    def _check_ep_degree(self) -> PipelineOptions:
        if self.sharers * self.mp_degree % self.ep_degree:
            names, values = self.product_of("dp_degree", "cp_degree", "mp_degree")
            raise ValueError(
                f"ep_degree {self.ep_degree} does not divide {names}, which is {values}; "
                "it adds no processes of its own"
            )
        return self


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of an "unknown name" message: the nearest known name, or else all of them."""
    names = sorted(known)
    if close := difflib.get_close_matches(name, names, n=1):
        return f"did you mean {close[0]!r}?"
    return f"choose from {', '.join(names)}" if names else "there are none"


def parse_options(model: type[_Model], values: dict[str, Any], owner: str) -> _Model:
    """Build `model`, or raise a `ConfigError` that names each wrong option of `owner`."""
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as error:
        problems = []
        for item in error.errors():
            name = ".".join(map(str, item["loc"]))
            reason = item["msg"].removeprefix("Value error, ")
            if item["type"] == "extra_forbidden":
                hint = f"; {suggest(name, model.model_fields)}" if len(item["loc"]) == 1 else ""
                problems.append(f"unknown option {name!r}{hint}")
            else:
                problems.append(f"{name}={item['input']!r}: {reason}" if name else reason)
        raise ConfigError(f"{owner}: " + "\n".join(problems)) from None
