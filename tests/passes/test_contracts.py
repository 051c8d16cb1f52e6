"""A built-in pass gets only the results that it declared, so no order is silently wrong."""

from typing import ClassVar

import paddle
import pytest

import paddle_pp_passes as pp
from paddle_pp_passes.compiler import Compiler
from paddle_pp_passes.ir import ops
from paddle_pp_passes.ir.facts import Result
from paddle_pp_passes.options import PipelineOptions
from paddle_pp_passes.passes import run_passes
from paddle_pp_passes.passes.manager import check_order, insert_passes, split_at
from tests.support.problems import gpt_problem
from tests.support.reference import sgd

COUNT = Result[int]("a count")
PROBLEM = gpt_problem(num_layers=1, hidden_dropout_prob=0.1).fixed()
LAYOUTS = {
    "plain": {"dp_degree": 2, "schedule_mode": "ZBH1", "recompute": True},
    "zero1": {"dp_degree": 2, "sharding_stage": 1, "device": "gpu", "mix_precision": {}},
    "zero3": {"dp_degree": 2, "sharding_stage": 3, "mp_degree": 2, "schedule_mode": "1F1B"},
}
# Either order of these is right, though it gives other ops.
COMMUTING = {("pp_simplify", "pp_cpu_kernels")}


def compiler_for(**options):
    with paddle.LazyGuard():
        model = PROBLEM.model()
    options = PipelineOptions(pp_degree=2, accumulate_steps=2, **options)
    return Compiler(model, sgd(model), PROBLEM.input_spec(), options)


def work_of(unit):
    """Each job, with the ops that it runs."""
    return [
        (str(job), sorted(op.name() for op in ops.ops_of(plan.programs[job.program].program)))
        for plan in unit.plans.values()
        for job in plan.jobs
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_swapping_two_neighbouring_passes_is_refused_or_changes_nothing(layout):
    compiler = compiler_for(**LAYOUTS[layout])
    passes, unit, outcomes = compiler.passes, compiler.run([]), {}
    for index, first in enumerate(passes[:-1]):
        second = passes[index + 1]
        swapped = [second, first, *passes[index + 2 :]]
        if (first.name, second.name) not in COMMUTING and is_accepted(swapped, unit.facts):
            twin = compiler.run(passes[:index]) if unit.plans else unit.clone()
            run_passes(swapped, twin)
            outcomes[first.name, second.name] = work_of(twin)
        run_passes([first], unit)
    run_passes(passes[-1:], unit)
    assert outcomes
    assert [pair for pair, work in outcomes.items() if work != work_of(unit)] == []


def is_accepted(passes, facts):
    try:
        check_order(passes, facts)
    except pp.Error:
        return False
    return True


def test_the_updates_cannot_come_before_the_reductions():
    before, reduce, after = split_at(compiler_for().passes, pp.Fact.REDUCTIONS)
    middle, finish, rest = split_at(after, pp.Fact.UPDATES)
    with pytest.raises(pp.Error, match="pp_finish_step needs gradient reductions; run pp_reduce"):
        check_order([*before, finish, reduce, *middle, *rest], [pp.Fact.MODEL])


def a_pass(run, *, built_in=True, **declared):
    namespace = {"__annotations__": {"name": ClassVar[str]}, "name": "pp_probe", **declared}
    module = "paddle_pp_passes.passes.probe" if built_in else "users_script"
    return type("Probe", (pp.Pass,), {**namespace, "__module__": module, "run": run})()


def empty_unit(*facts):
    return pp.Unit(paddle.static.Program(), set(facts))


@pytest.mark.parametrize(
    ("field", "fact"),
    [
        ("model", "MODEL"),
        ("num_stages", "STAGES"),
        ("weight_stages", "STAGES"),
        ("updates", "REDUCTIONS"),
        ("sharding", "SHARDS"),
        ("plans", "JOBS"),
        ("cpu_plans", "CPU_PLANS"),
    ],
)
def test_a_built_in_pass_cannot_read_what_it_did_not_declare(field, fact):
    def read(self, unit):
        getattr(unit, field)

    unit = empty_unit(pp.Fact[fact])
    setattr(unit, field, object())
    with pytest.raises(pp.Error, match=f"pp_probe uses unit.{field}, but .*Fact.{fact}"):
        run_passes([a_pass(read, conflicts=())], unit)
    run_passes([a_pass(read, requires=(pp.Fact[fact],), conflicts=())], unit)


def test_a_users_pass_reads_any_field():
    seen = {}

    def read(self, unit):
        seen.update({name: getattr(unit, name) for name in ("updates", "num_stages", "plans")})

    run_passes([a_pass(read, built_in=False)], empty_unit())
    assert (seen["updates"], seen["num_stages"], seen["plans"]) == ([], 1, {})


def test_a_typed_result_goes_from_its_provider_to_the_passes_that_declare_it():
    seen = []
    provider = a_pass(lambda self, unit: unit.put(COUNT, 3), provides=(COUNT,))
    reader = a_pass(
        lambda self, unit: seen.append(unit.get(COUNT) if unit.has(COUNT) else None),
        optionally_requires=(COUNT,),
    )
    run_passes([reader], empty_unit())
    run_passes(insert_passes([provider], [reader], known=()), empty_unit())
    assert seen == [None, 3]
    with pytest.raises(pp.Error, match="pp_probe needs a count"):
        run_passes([reader, provider], empty_unit())
    with pytest.raises(pp.Error, match=r"uses unit\.get, but does not declare 'a count'"):
        run_passes([provider, a_pass(lambda self, unit: unit.get(COUNT))], empty_unit())
    with pytest.raises(pp.Error, match="no pass has provided a count"):
        run_passes([a_pass(lambda self, unit: None, provides=(COUNT,))], empty_unit())
