"""The private parts of Paddle's auto-parallel engine, which only `pp.register()` needs."""
# ruff: noqa: F401

from paddle.distributed import collective
from paddle.distributed.auto_parallel import interface
from paddle.distributed.auto_parallel.placement_type import to_placements
from paddle.distributed.auto_parallel.static import pir_pass
from paddle.distributed.auto_parallel.static.converter import Converter
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec
from paddle.distributed.auto_parallel.static.pir_pass import ReshardPasses
from paddle.distributed.auto_parallel.static.process_group import get_process_group
from paddle.distributed.auto_parallel.static.reshard_funcs.base_reshard_func import (
    copy_dist_attr_with_new_member,
)
from paddle.distributed.auto_parallel.static.utils import to_list
from paddle.distributed.passes.pass_base import PassBase
