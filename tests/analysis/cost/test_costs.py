"""Hardware descriptions, and what follows from them: the cuts, `auto` and the predicted step."""

import codecs
import json
from functools import partial

import pytest
import yaml

from paddle_pp_passes.analysis.cost.stage_costs import stage_costs
from paddle_pp_passes.analysis.cost.step_time import estimate_step_time
from paddle_pp_passes.analysis.cost.timing import CostModel
from paddle_pp_passes.analysis.cost.utilisation import step_flops
from paddle_pp_passes.analysis.memory import estimate_memory
from paddle_pp_passes.errors import ConfigError, SetupError
from paddle_pp_passes.hardware import SHIPPED, choose_hardware, measured, read_hardware, usual
from paddle_pp_passes.ir import grouped, ops
from paddle_pp_passes.models.gpt import GPT, GPTConfig
from paddle_pp_passes.models.llama import Llama, LlamaConfig
from paddle_pp_passes.schedule import Costs, simulate, stages_per_rank_of
from tests.support import problems
from tests.support.commands import ROOT
from tests.support.reference import Problem


def gpt(layers=4, vocabulary=512):
    config = GPTConfig(vocabulary, 1024, layers, 8, 512)
    return Problem(partial(GPT, config), partial(problems.tokens, length=512), ())


def on_gpus(problem, **options):
    return problem.compile(**{"device": "gpu", "pp_degree": 2, "accumulate_steps": 6} | options)


def test_an_edited_description_reads_as_people_save_it(tmp_path):
    text = SHIPPED["h100"].read_text().replace("3350.0e+9", "335e10").replace("\n", "\r\n")
    (tmp_path / "größer.yaml").write_bytes(codecs.BOM_UTF8 + text.encode())
    assert read_hardware(str(tmp_path / "größer.yaml")) == read_hardware(" H100")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("efficiency", "eficiency"), "did you mean 'efficiency'"),
        (("2039.0e+9", "-1"), "bytes_per_second"),
        (("2039.0e+9", ".nan"), "bytes_per_second"),
        (("device: gpu", "device: [gpu"), "own.yaml:.*bad YAML"),
        (("device: gpu", "device: gpu\ndevice: gpu"), "duplicate key device"),
        (("attention_efficiency: 0.75", "attention_by_head_size: {flash: {}}"), "'flash_attn_v3'"),
        (("device: gpu", "device: cpu"), "describes a cpu"),
    ],
)
def test_a_wrong_description_is_refused(tmp_path, change, message):
    (tmp_path / "own.yaml").write_text(SHIPPED["a100"].read_text().replace(*change))
    with pytest.raises(ConfigError, match=message):
        choose_hardware(str(tmp_path / "own.yaml"), "gpu", None, 0)


def test_this_machine_is_measured_once(monkeypatch):
    first = choose_hardware("measured", "cpu", "test", 0)
    assert first.name.endswith("measured")
    assert 1e8 < first.flops_per_second["float32"] < 1e13
    monkeypatch.setattr(measured, "probe", None)
    assert choose_hardware(None, "cpu", "test", 10**9) == first
    assert choose_hardware(None, "cpu", "test", 10) == usual("cpu")


def test_without_a_place_to_keep_a_measurement_the_shipped_rates_serve(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv(measured.CACHE_VARIABLE, str(tmp_path / "file"))
    assert choose_hardware(None, "cpu", "test", 10**9) == usual("cpu")
    with pytest.raises(SetupError, match=measured.CACHE_VARIABLE):
        choose_hardware("measured", "cpu", "test", 0)


def test_a_heavy_head_gets_fewer_layers_beside_it():
    unit = on_gpus(gpt(vocabulary=30_000))
    assert unit.weight_stages["layers.2.norm1.weight"] == (0,)
    costs = stage_costs(unit)
    first, second = map(sum, zip(costs.f, costs.i, costs.w, strict=True))
    assert first == pytest.approx(second, rel=0.15)


def test_auto_is_the_default_and_beats_1f1b_within_its_peak():
    auto, usual = on_gpus(gpt()), on_gpus(gpt(), schedule_mode="1F1B")
    assert auto.schedule.name == "auto"
    assert estimate_memory(auto).peak_bytes <= estimate_memory(usual).peak_bytes
    assert estimate_step_time(auto).seconds < estimate_step_time(usual).seconds


def test_auto_counts_the_recomputed_values_that_a_late_w_would_keep():
    units = (on_gpus(gpt(), recompute=True, schedule_mode=m) for m in ("auto", "1F1B", "ZBH1"))
    auto, usual, split = (estimate_memory(unit).peak_bytes for unit in units)
    assert auto <= usual < split


def test_auto_uses_the_memory_that_it_is_given_and_no_more():
    peak = estimate_memory(on_gpus(gpt(), pp_degree=3)).peak_bytes
    seconds = []
    for limit in (int(0.75 * peak), peak, 2 * peak):
        unit = on_gpus(gpt(), pp_degree=3, memory_limit=limit)
        assert estimate_memory(unit).peak_bytes <= limit
        seconds.append(estimate_step_time(unit).seconds)
    assert seconds[0] > seconds[1] > seconds[2]


@pytest.mark.parametrize("schedule_mode", ["1F1B", "ZBV"])
def test_with_long_jobs_the_predicted_step_is_the_simulators_makespan(schedule_mode):
    cuts = [f"layers.{index}" for index in range(1, 3 * stages_per_rank_of(schedule_mode))]
    options = {"pp_degree": 3, "schedule_mode": schedule_mode, "split_points": cuts}
    unit = on_gpus(problems.SMALL_MLP.fixed(), **options)
    seconds = {"F": 100, "I": 150, "W": 70, "B": 220}
    names = (name for plan in unit.plans.values() for name in plan.programs)
    given = {name: seconds[kind] for name in names if (kind := name.split(".")[1]) in seconds}
    simulated = simulate(unit.schedule, Costs([100] * unit.num_stages, 150, 70))
    expected = simulated.makespan, simulated.bubble
    step = estimate_step_time(unit, given)
    assert (step.seconds, step.bubble) == pytest.approx(expected, rel=1e-4)


def test_a_reduction_that_nothing_hides_adds_its_time_on_the_link():
    alone, paired = (estimate_step_time(on_gpus(gpt(1), pp_degree=1, dp_degree=n)) for n in (1, 2))
    gradient_bytes = 4 * sum(int(weight.size) for weight in gpt(1).model().parameters())
    on_the_link = gradient_bytes / read_hardware("a100").link.bytes_per_second
    assert on_the_link < paired.seconds - alone.seconds < 2 * on_the_link


@pytest.mark.parametrize(("stage", "gathers"), [(0, 2), (1, 3 + 1), (2, 6 * 3 + 1)])
def test_a_cpu_pays_for_each_collective_at_the_rate_of_collectives(tmp_path, stage, gathers):
    def seconds(efficiency):
        link = {"bytes_per_second": 1e9, "collective_efficiency": efficiency}
        file = tmp_path / f"{efficiency}.yaml"
        file.write_text(yaml.safe_dump(usual("cpu").model_dump(exclude_none=True) | {"link": link}))
        layout = {"dp_degree": 2, "sharding_stage": stage, "accumulate_steps": 6}
        return estimate_step_time(gpt(1).compile(hardware=str(file), **layout)).seconds

    half_the_weights = 2 * sum(int(weight.size) for weight in gpt(1).model().parameters())
    assert seconds(0.5) - seconds(1) == pytest.approx(gathers * half_the_weights / 1e9, rel=1e-3)


def test_model_flops_are_megatrons_whatever_the_layout_and_the_recomputation():
    layers, width, length, vocabulary, samples = 2, 1024, 512, 512, 2 * 6 * 2
    per_token = layers * (24 * width**2 + 4 * length * width) + 2 * width * vocabulary
    layout = {"dp_degree": 2, "mp_degree": 2, "recompute": True, "mix_precision": {}}
    found = step_flops(on_gpus(gpt(layers), **layout))
    skipped = 3 * layers * 2 * length * width * length * samples
    assert found == pytest.approx((3 * per_token * length * samples, 8 * 312e12, skipped))
    assert found.mfu(found.model_flops / 312e12) == pytest.approx(1 / 8)


def experts_alone(rows, inputs, outputs):
    """The cost model, and the product of 16 experts with so many rows each."""
    config = LlamaConfig(
        *(32, inputs, 1, 8, 8 * rows), num_experts=16, expert_hidden_size=outputs // 2
    )
    task = Problem(partial(Llama, config), partial(problems.tokens, length=8 * rows), ())
    precision = {"dtype": "bfloat16"}
    unit = task.compile(device="gpu", hardware="h100", microbatch_size=1, mix_precision=precision)
    return unit, next(op for op in ops.ops_of(unit.program) if op.name() == grouped.PRODUCT)


@pytest.mark.parametrize("rows", [64, 1024])
def test_the_experts_products_cost_what_a_loop_over_them_took_on_an_h100(rows):
    table = json.loads((ROOT / "benchmarks" / "h100_rates.json").read_text())["experts"]["rows"]
    looped, from_python = next(r[4:6] for r in table if r[:4] == [rows, 2048, 1536, "forward"])
    unit, product = experts_alone(rows, 2048, 1536)
    model = CostModel(unit)
    device, host = model.seconds(product) * 1e6, model.host_seconds(product) * 1e6
    assert device == pytest.approx(looped, rel=0.2)
    assert max(device, host) == pytest.approx(from_python, rel=0.2)


def test_a_router_in_float32_does_not_lower_the_peak_that_the_mfu_is_a_share_of():
    assert step_flops(experts_alone(64, 256, 256)[0]).peak_flops_per_second == 989.4e12


def test_a_slow_host_sets_the_pace():
    unit, _ = experts_alone(64, 256, 256)
    slow = unit.hardware = unit.hardware.model_copy(update={"product_launch_seconds": 1.0})
    # The router's, the head's and attention's products are far fewer than the experts' 6 × 16.
    launches = estimate_step_time(unit).seconds / unit.schedule.num_microbatches
    assert 96 < launches / slow.product_launch_seconds < 96 + 20
