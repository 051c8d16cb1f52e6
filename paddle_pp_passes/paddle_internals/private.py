"""Paddle's private modules and names. The rest of the package takes them from here."""
# ruff: noqa: F401

from paddle import _C_ops, _pir_ops
from paddle.autograd import backward_utils, ir_backward
from paddle.autograd.backward_utils import get_real_op_inputs
from paddle.autograd.py_layer import PyLayer, PyLayerMeta
from paddle.base import core, data_feeder, dygraph, framework, libpaddle, unique_name
from paddle.base.dygraph.base import NON_PERSISTABLE_VAR_NAME_SUFFIX
from paddle.base.dygraph.math_op_patch import TensorSize
from paddle.base.framework import EagerParamBase
from paddle.base.libpaddle import pir
from paddle.base.variable_index import _setitem_static
from paddle.jit.dy2static import convert_call_func
from paddle.jit.dy2static.parameter_recorder import (
    ParametersRecorder,
    _global_inplace_map,
    _global_parameter_recorder,
)
from paddle.jit.dy2static.program_translator import (
    ConcreteProgram,
    StaticFunction,
    graph_tracing_guard,
)
from paddle.nn.functional import sdpa
from paddle.nn.initializer.lazy_init import lazy_init_helper
from paddle.nn.layer import layers, rnn
from paddle.nn.layer.layers import HookRemoveHelper
from paddle.pir import core as pir_core
from paddle.pir.core import _convert_into_value
from paddle.tensor import creation
from paddle.utils import inplace_utils
