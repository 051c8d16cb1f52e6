import numpy as np
import paddle
import pytest

from paddle_pp_passes.errors import ConfigError
from paddle_pp_passes.training.config import load_config
from paddle_pp_passes.training.setup import build_setup
from tests.support.commands import ROOT
from tests.support.llama import llama_problem
from tests.support.reference import assert_trains_like_plain_paddle

EVERY_OPTION = {"qkv_bias": True, "qk_norm": True, "sliding_window": 3, "tie_word_embeddings": True}
EVERY_OPTION |= {"pad_token_id": 3}


@pytest.mark.parametrize(
    "problem", [llama_problem().fixed(), llama_problem(**EVERY_OPTION)], ids=["plain", "options"]
)
def test_trains_like_plain_paddle(problem):
    assert_trains_like_plain_paddle(problem, pp_degree=2)


def test_padding_is_left_out_of_the_loss():
    problem = llama_problem()
    model, (tokens, labels) = problem.model(), problem.batch(2)
    padded = np.where(np.arange(6) < 4, labels, -100)

    def loss(*arrays):
        return float(model(*map(paddle.to_tensor, arrays)))

    assert loss(tokens, padded) == pytest.approx(loss(tokens[:, :4], labels[:, :4]))
    assert loss(tokens, np.full_like(labels, -100)) == 0


@pytest.mark.parametrize(("name", "count"), [("8B", 8_030_261_248), ("70B", 70_553_706_496)])
def test_shipped_files_have_the_sizes_of_llama_3(name, count):
    model = build_setup(load_config(ROOT / f"configs/llama_{name}.yaml", warn=pytest.fail)).model
    assert sum(int(np.prod(weight.shape)) for weight in model.parameters()) == count


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["name=Lama"], "no built-in model 'Lama'; did you mean 'Llama'"),
        (["name=llama", "num_key_value_heads=3"], "num_key_value_heads 3 does not divide"),
        (["name=Llama", "hidden_size=12", "num_attention_heads=4"], "a head has 3"),
        (["rope_theta=1e4"], "Model.rope_theta does not apply to GPT"),
    ],
)
def test_refused_settings(keys, message):
    with pytest.raises(ConfigError, match=message):
        build_setup(load_config(overrides=[f"Model.{key}" for key in keys]))
