"""PaddleFormers' mixtures of experts, as they are shipped."""

import sys
from types import ModuleType

import pytest

from paddle_pp_passes.analysis.patterns.outcomes import outcomes_of
from tests.formers.test_models import check


class _Empty(ModuleType):
    """In place of PaddleFleet, which needs a GPU. These models only import it."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {})


for _name in (
    "paddlefleet_ops",
    "paddlefleet_ops.deep_ep",
    "paddleformers.transformers.gpt_provider",
):
    sys.modules.setdefault(_name, _Empty(_name))


def recognised(unit):
    return [(each.fusion, each.obstacle) for each in outcomes_of(unit) if "experts" in each.fusion]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("GptOss", {}),
        ("DeepseekV3", {}),
        ("Qwen3Moe", {}),
    ],
)
def test_the_experts_are_recognised(family, changes):
    # DeepSeek's code tests the number of samples, so that is fixed.
    pipe, _ = check(family, changes, samples=5, accumulate_steps=1)
    assert recognised(pipe._training) == [("4 experts", None)] * 2
