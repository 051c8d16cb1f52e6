"""A device and its links as a few rates. docs/planning.md describes each key."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.options import Bytes, Options, parse_options, suggest
from paddle_pp_passes.targets.base import Target
from paddle_pp_passes.targets.registry import target_for
from paddle_pp_passes.yaml_files import infer_types, read_document

SHIPPED = {file.stem: file for file in sorted(Path(__file__).parent.glob("*.yaml"))}

MAX_P2P_CHANNELS = 2
"""Each channel of an open send or receive holds an SM, which spins until the peer comes. Over
NVSwitch NCCL would take 16 or more; 2 is what it takes over PCIe (`graph/paths.cc`)."""
ALL_TO_ALL_CHANNELS = 16
"""For a process with an all-to-all, which is made of sends and needs all of the link."""

Rate = Annotated[float, Field(ge=1, le=1e30)]
Seconds = Annotated[float, Field(ge=0, le=1e3)]
Share = Annotated[float, Field(ge=1e-6, le=1)]
_Dtype = Literal["float64", "float32", "float16", "bfloat16"]
_Attention = Literal["flash_attn", "flashmask_attention", "flash_attn_v3", "flashmask_attention_v2"]


class Link(Options):
    """One direction of one device's connection."""

    bytes_per_second: Rate
    latency: Seconds = 0.0
    collective_efficiency: Share = 1.0
    """A collective's speed, as a share of a lone message's: every member sends and receives."""
    switch_efficiency: Share | None = None
    """The same for an all-reduce that the switch sums, if it can."""
    channel_bytes_per_second: Rate | None = None
    """What one of a GPU's multiprocessors can send over it."""

    def seconds(self, nbytes: float) -> float:
        return self.latency + nbytes / self.bytes_per_second

    def gather_seconds(self, nbytes: float, members: int) -> float:
        """An all-gather of `nbytes` in all on a ring. An all-reduce takes twice as long."""
        return (members - 1) * self.seconds(nbytes / members) / self.collective_efficiency


class Host(Options):
    """A node's own memory, and its devices' way to it. A rate is that of one direction."""

    memory_bytes: Annotated[Bytes, Field(ge=2**10, le=2**60)] | None = None
    bytes_per_second: Rate = 12e9
    """Of one device. By default what PCIe 3 reaches."""
    node_bytes_per_second: Rate | None = None
    """Of all of a node's devices together."""
    duplex_efficiency: Share = 1.0
    """The share of a device's rate that is left while it copies both ways."""
    latency: Seconds = 0.0


class Hardware(Options):
    name: Annotated[str, BeforeValidator(str)]
    device: Annotated[Literal["cpu", "gpu"], BeforeValidator(lambda name: str(name).lower())]
    compute_capability: Annotated[float, Field(ge=1, le=100)] | None = None
    """A GPU's architecture, which decides its kernels. By default 8.0."""
    memory_bytes: Annotated[Bytes, Field(ge=2**10, le=2**60)] | None = None
    """What one rank can allocate on it. Without it, no job is judged to fit or not."""
    flops_per_second: Annotated[dict[_Dtype, Rate], Field(min_length=1)]
    """Of matrix products. A dtype that is not listed runs at the lowest rate."""
    bytes_per_second: Rate
    efficiency: Share = 1.0
    """The share of those two peaks that kernels reach."""
    memory_efficiency: Share | None = None
    """That of a plain pass over memory, if it is another."""
    kernel_efficiencies: dict[str, Share] = Field(default_factory=dict)
    """The speed of some kernels that memory bounds, as a share of a plain pass's."""
    unhidden_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Of the shorter of a GPU product's arithmetic and its memory traffic."""
    convolution_efficiency: Share = 1.0
    """A convolution's speed, as a share of a matrix product's."""
    attention_efficiency: Share = 1.0
    """The same for an attention kernel, such as flash attention."""
    attention_by_head_size: dict[_Attention, dict[PositiveInt, Share]] = Field(default_factory=dict)
    """In its place for these kernels, and for their arithmetic alone. Other sizes are padded."""
    multiprocessors: PositiveInt | None = None
    """A GPU's. Without them, communication takes none from the kernels beside it."""
    elements_per_second: dict[str, Rate] = Field(default_factory=dict)
    """For the kernels whose time does not follow from their bytes."""
    op_seconds: Seconds = 0.0
    product_seconds: Seconds | None = None
    """The fixed cost of a product on a GPU, if it is not an op's."""
    job_seconds: Seconds = 0.0
    launch_seconds: Seconds = 0.0
    """The time that a GPU's host takes to queue a kernel."""
    product_launch_seconds: Seconds = 0.0
    cores: PositiveInt | None = None
    """A CPU's rates are one core's, and a node's ranks share this many. By default one each."""
    devices_per_node: PositiveInt | None = None
    link: Link
    network: Link | None = None
    """Between nodes."""
    host: Host = Host()

    @property
    def target(self) -> Target:
        return target_for(self.device)

    def host_rate(self, ranks: int, *, both_ways: bool = False) -> float:
        """Between a device and pinned memory, in a job of so many ranks that all copy."""
        host, sharing = self.host, min(ranks, self.devices_per_node or ranks)
        own = host.bytes_per_second * (host.duplex_efficiency if both_ways else 1)
        return min(own, (host.node_bytes_per_second or own * sharing) / sharing)

    def copy_seconds(self, link: Link, nbytes: float) -> float:
        """What a message takes from the time of the rank at each end: a CPU's cores copy it."""
        return 0.0 if self.target.has_streams else link.seconds(nbytes) / 2

    def message_seconds(self, link: Link, nbytes: float) -> float:
        """The same, with the job that sends or receives it."""
        return self.job_seconds + self.copy_seconds(link, nbytes) if nbytes else 0.0


def usual(device: str) -> Hardware:
    """What stands for a device that is neither named nor measured."""
    return read_hardware(target_for(device).usual_hardware)


def read_hardware(name_or_file: str) -> Hardware:
    """A shipped description, by its name in any letter case, or a YAML file."""
    name = name_or_file.strip().lower()
    if name in SHIPPED:
        return _shipped(name)
    if not Path(name).suffix and "/" not in name:
        raise ConfigError(
            f"unknown hardware {name_or_file!r}; {suggest(name, [*SHIPPED, 'measured'])} "
            "(or give the path of a YAML file)"
        )
    return _read_file(Path(name_or_file))


@functools.cache
def _shipped(name: str) -> Hardware:
    return _read_file(SHIPPED[name])


def _read_file(file: Path) -> Hardware:
    values = infer_types(read_document(file.expanduser()).values)
    return parse_options(Hardware, {"name": file.stem, **values}, str(file))
