"""The walk against the allocator, op by op."""

import functools

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from paddle_pp_passes.analysis.memory import estimate_memory
from paddle_pp_passes.analysis.memory.kernels import WITHOUT_SCRATCH
from paddle_pp_passes.compiler import Compiler
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.traits import traits_of
from paddle_pp_passes.options import PipelineOptions
from tests.analysis.memory import zoo
from tests.analysis.memory.probes import misses_by_op
from tests.support.problems import SMALL_GPT
from tests.support.reference import clipped_adamw

CASES = [
    (zoo.on_images, (3, 6, 10, 12), True),
    (zoo.on_sequences, (3, 10, 24), True),
    (zoo.on_sequences, (3, 10, 24), False),
    (zoo.sorting_and_spectra, (4, 6, 12), False),
]


@functools.cache
def compiled(make_layers, shape, is_free, device="cpu"):
    model = zoo.SideBySide(make_layers())
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    spec = paddle.static.InputSpec([None, *shape[1:]] if is_free else shape)
    return Compiler(model, optimizer, [spec], PipelineOptions(device=device)).training()


@pytest.mark.parametrize(("make_layers", "shape", "is_free"), CASES)
def test_every_op_peaks_at_exactly_the_predicted_bytes(make_layers, shape, is_free):
    x = np.random.default_rng(0).random(shape, np.float32)
    assert misses_by_op(compiled(make_layers, shape, is_free), x) == []


def test_so_do_ops_whose_sizes_are_found_by_building_them():
    functions = [
        lambda x: paddle.fft.rfft(x, axis=1).abs(),
        lambda x: x.median(1),
        lambda x: F.interpolate(x, scale_factor=2, mode="linear", data_format="NCW"),
        lambda x: F.max_pool1d(x, 3, 2)[:, ::2],
    ]
    model = zoo.SideBySide(list(map(zoo.Apply, functions)))
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    spec = paddle.static.InputSpec([None] * 3)
    unit = Compiler(model, optimizer, [spec], PipelineOptions()).training()
    x = np.random.default_rng(0).random((4, 7, 12), np.float32)
    assert misses_by_op(unit, x) == []


def test_each_op_that_is_said_to_have_no_scratch_was_measured():
    measured = {traits_of(op).stem for case in CASES for op in ops.ops_of(compiled(*case).program)}
    assert not WITHOUT_SCRATCH - measured


@pytest.mark.parametrize(("device", "unknown"), [("cpu", "svd"), ("gpu", "argsort, svd")])
def test_the_report_names_the_ops_whose_scratch_is_unknown(device, unknown):
    layers = [zoo.Apply(lambda x: paddle.linalg.svd(x.sort())[1])]
    (caveat,) = estimate_memory(compiled(lambda: layers, (4, 4), False, device)).caveats
    assert f"scratch space of {unknown} is unknown" in caveat


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"device": "gpu", "mix_precision": {"dtype": "float16"}, "mp_degree": 2},
        {"device": "gpu", "dp_degree": 2, "pp_degree": 2, "sharding_stage": 3},
    ],
    ids=str,
)
def test_an_ordinary_job_has_no_caveat(options):
    unit = SMALL_GPT.fixed().compile(clipped_adamw, accumulate_steps=2, **options)
    assert estimate_memory(unit).caveats == ()
