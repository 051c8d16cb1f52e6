"""Compiling changes nothing that it was given, and running changes no compiled unit."""

import copy

import numpy as np
import pytest

from paddle_pp_passes.compiler import Compiler
from paddle_pp_passes.compiler.estimate import estimate_step
from paddle_pp_passes.options import PipelineOptions
from paddle_pp_passes.passes.graph.simplify import Simplify
from tests.support.problems import SMALL_MLP
from tests.support.reference import clipped_adamw


def contents(thing):
    """Its attributes, with a copy of each container, so that a write into one shows too."""
    return {
        name: copy.copy(value) if isinstance(value, (list, dict, set)) else value
        for name, value in vars(thing).items()
        if name != "_built"  # Paddle's own mark on a layer that it has called with hooks.
    }


def same(first, second):
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    if isinstance(first, list):
        return len(first) == len(second) and all(map(same, first, second))
    return first is second or (isinstance(first, set) and first == second)


@pytest.mark.parametrize(
    "options",
    [
        {"pp_degree": 2, "dp_degree": 2, "memory_limit": "1GiB"},  # Chooses its chunks, and fits.
        {"mp_degree": 2, "tensor_parallel": {"layers.0": "column", "layers.1": "row"}},
        {"device": "gpu", "dp_degree": 2, "sharding_stage": 3, "mix_precision": {}},
    ],
    ids=["auto", "split", "sharded"],
)
def test_compiling_changes_nothing_that_it_was_given(options):
    problem = SMALL_MLP.fixed()
    model = problem.model()
    optimizer, checked = clipped_adamw(model), PipelineOptions(accumulate_steps=4, **options)
    compiler = Compiler(model, optimizer, problem.input_spec(), checked, [Simplify()])
    given = [compiler, compiler.model, compiler.optimizer, checked, optimizer, *compiler.passes]
    given += model.sublayers(include_self=True)
    before, weights = list(map(contents, given)), [each.numpy() for each in model.parameters()]

    unit = compiler.training(checked.world_size - 1)
    states, results = dict(unit.states), dict(unit.results)
    compiler.evaluation(unit)
    estimate_step(compiler)

    for each, old in zip(given, before, strict=True):
        now = contents(each)
        assert [name for name in old | now if not same(old.get(name), now.get(name))] == [], each
    assert same(unit.states, states) and same(unit.results, results)
    assert all(map(np.array_equal, weights, model.parameters()))


def test_a_pipeline_changes_neither_its_compiler_nor_its_unit():
    pipe = SMALL_MLP.pipeline(pp_degree=2, accumulate_steps=2)
    compiler, unit = pipe._compiled.compiler, pipe._training
    fields, passes_run = contents(compiler), list(unit.seconds)
    assert passes_run[-1] == "pp_lower_to_cpu"
    pipe.step(*SMALL_MLP.batch(4))
    unit.model.layer.layers[0].weight.stop_gradient = True
    pipe.step(*SMALL_MLP.batch(4))
    assert pipe._training is not unit
    assert same(contents(compiler), fields) and list(unit.seconds) == passes_run
