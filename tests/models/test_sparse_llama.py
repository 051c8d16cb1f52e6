"""The built-in Llama's experts and latent attention."""

import json
from pathlib import Path

import numpy as np
import paddle
import pytest

from paddle_pp_passes.errors import ConfigError, Error
from paddle_pp_passes.ir import grouped, ops
from paddle_pp_passes.models.pretrained import families
from paddle_pp_passes.training.config import load_config
from paddle_pp_passes.training.data.datasets import load_data
from paddle_pp_passes.training.setup import build_setup, family_of
from paddle_pp_passes.training.trainer.feeding import feeder_for
from tests.compiler.test_folding import COPIES, DEPTH, GPU, compiled, contents, left_out  # noqa: F401
from tests.support.commands import ROOT, TINY_JOB
from tests.support.llama import EXPERTS, LIKE_DEEPSEEK, llama_problem
from tests.support.reference import assert_trains_like_plain_paddle

BIAS = "layers.1.mlp.gate.e_score_correction_bias"


@pytest.mark.parametrize(
    "problem",
    [llama_problem(**EXPERTS).fixed(), llama_problem(3, **LIKE_DEEPSEEK)],
    ids=["softmax", "deepseek"],
)
def test_trains_like_plain_paddle_on_the_chosen_rows_alone(problem):
    pipe, _ = assert_trains_like_plain_paddle(problem, pp_degree=2, steps=2)
    names = [op.name() for op in ops.ops_of(pipe._training.program)]
    assert names.count(grouped.PRODUCT) == 4 and "pd_op.einsum" not in names
    metrics = pipe.metrics
    assert metrics["loss"] == pytest.approx(
        metrics["cross_entropy"] + 0.1 * metrics["balance_loss"]
    )
    assert 1 < metrics["load_imbalance"] <= 4


def test_equal_layers_are_folded(left_out):  # noqa: F811
    problem = llama_problem(DEPTH, **EXPERTS).fixed()
    folded = compiled(problem, None, **GPU)
    assert left_out == COPIES
    assert contents(folded) == contents(compiled(problem, lambda *_: None, **GPU))


def outputs(model, *arrays):
    return {name: float(value) for name, value in model(*map(paddle.to_tensor, arrays)).items()}


def test_padding_counts_in_no_statistic():
    problem = llama_problem(2, **LIKE_DEEPSEEK)
    tokens, labels = problem.batch(2)
    labels[:, :2] = -100  # A prompt counts.
    tokens, labels = tokens[:, :4], labels[:, :4]
    padded = (
        np.pad(tokens, [(0, 0), (0, 2)]),
        np.pad(labels, [(0, 0), (0, 2)], constant_values=-100),
    )
    positions = np.array([[0, 1, 2, 3, 0, 0]] * 2)
    forms = [(tokens, labels), padded, (*padded, positions)]
    forms.append(tuple(array.reshape(1, -1) for array in forms[-1]))
    models = [problem.model() for _ in forms]
    first, *others = (outputs(model, *form) for model, form in zip(models, forms, strict=True))
    assert others == [pytest.approx(first, rel=1e-5)] * 3
    pending = [model.layers[1].mlp.gate.pending.tolist() for model in models]
    assert pending == [pending[0]] * 4 and sum(pending[0][:-1]) == 8 * 2


def test_the_bias_moves_once_a_step_against_the_whole_steps_load():
    def after(microbatches):
        problem = llama_problem(2, **LIKE_DEEPSEEK | {"microbatches_per_step": microbatches})
        model, batch = problem.model(), problem.batch(6)
        for arrays in list(zip(*(np.split(each, 3) for each in batch), strict=True)):
            outputs(model, *arrays)
        return model.state_dict()[BIAS].numpy(), model.layers[1].mlp.gate.pending.numpy()

    (still, pending), (moved, left) = after(4), after(3)
    assert not still.any() and not left.any()
    load = pending[:-1]
    np.testing.assert_allclose(moved, 0.05 * np.sign(load.mean() - load))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["num_shared_experts=1"], "num_shared_experts needs num_experts"),
        (["num_experts=6", "router_groups=4"], "num_experts 6 must make router_groups 4"),
        (["num_experts=4", "num_experts_per_tok=5"], "more than the 4 experts"),
        (["num_experts=4", "dense_layers=[8]"], "dense_layers has 8"),
        (["num_experts=4", "router_bias_update_rate=0.1"], "needs a router with a bias"),
        (
            ["num_experts=4", "router_bias=true", "router_bias_update_rate=1", "lora=true"],
            "freezes",
        ),
        (["v_head_dim=8"], "v_head_dim needs kv_lora_rank"),
        (["kv_lora_rank=8"], "needs a qk_rope_head_dim below head_dim 64"),
        (["name=GPT", "num_experts=4"], "Model.num_experts does not apply to GPT"),
    ],
)
def test_refused_settings(keys, message):
    with pytest.raises(ConfigError, match=message):
        build_setup(load_config(overrides=[f"Model.{key}" for key in ("name=Llama", *keys)]))


def test_a_short_step_moves_the_bias_too():
    keys = *TINY_JOB, "Model={name: Llama, num_experts: 4, router_bias: true}"
    config = load_config(overrides=[*keys, "Distributed.pp_degree=1"])
    data = load_data(config)
    feeder = feeder_for(config, data, build_setup(config))
    feeder.step(data.train, 0, 2)
    assert np.abs(feeder.pipe.state_dict()[BIAS].numpy()).max() == pytest.approx(0.001)


@pytest.mark.ranks(2)
def test_with_sequence_parallelism_and_recomputation():
    options = {"mp_degree": 2, "sequence_parallel": True, "recompute": True}
    assert_trains_like_plain_paddle(llama_problem(2, **LIKE_DEEPSEEK).fixed(), steps=2, **options)


def test_a_model_that_no_family_computes_is_not_exported():
    config = load_config(overrides=["Model={name: Llama, num_experts: 4, num_shared_experts: 1}"])
    model = build_setup(config).model
    with pytest.raises(
        ConfigError, match=r"Mixtral, would have Model\.num_shared_experts 0, not 1"
    ):
        families.require_equal(model.config, family_of(config, model))


def from_config_json(**settings):
    Path("source").mkdir()
    Path("source/config.json").write_text(json.dumps(settings))
    config = load_config(overrides=["Model.pretrained=source"], warn=lambda _: None)
    return build_setup(config, weights=False).model


def size_of(model):
    return sum(int(np.prod(weight.shape)) for weight in model.parameters())


def test_the_defaults_of_deepseek_v3_and_its_stock_code():
    code = {"AutoModel": "modeling_deepseek.DeepseekV3Model"}
    assert size_of(from_config_json(model_type="deepseek_v3", auto_map=code)) == 671_026_419_200


@pytest.mark.parametrize(
    ("name", "billions"), [("qwen3_30B_A3B", 30.5), ("ernie45_21B_A3B", 21.8)], ids=str
)
def test_shipped_files_have_the_published_sizes(name, billions):
    model = build_setup(load_config(ROOT / f"configs/{name}.yaml", warn=pytest.fail)).model
    assert round(size_of(model) / 1e9, 1) == billions


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("mixtral", "router_jitter_noise", 0.1),
        ("qwen3_moe", "use_sliding_window", True),
        ("qwen3_moe", "num_hidden_layers", 10**9),
        ("ernie4_5_moe", "use_bias", True),
        ("ernie4_5_moe", "moe_gate_act", "sigmoid"),
        ("deepseek_v3", "quantization_config", {"quant_method": "fp8"}),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "auto_map", {"AutoModel": "own.Model"}),
        ("deepseek_v3", "num_key_value_heads", 1),
    ],
)
def test_a_config_value_that_is_not_implemented_is_refused_by_name(model_type, key, value):
    with pytest.raises(Error, match=key):
        from_config_json(model_type=model_type, **{key: value})
