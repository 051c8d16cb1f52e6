import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.commands import ROOT, metrics, overriding, run, train_here

MODULE = """\
import numpy as np
import paddle

class Line(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = paddle.nn.Linear(2, 2), paddle.nn.Linear(2, 1)

    def forward(self, x):
        return self.second(self.first(x)).mean()

def assigned():
    model = Line()
    for parameter in model.parameters():
        parameter.set_value(np.full(parameter.shape, 2, "float32"))
    return model

def loaded():
    model = Line()
    model.set_state_dict({k: paddle.full(v.shape, 2.0) for k, v in model.state_dict().items()})
    return model

def initialized():
    model = Line()
    for parameter in model.parameters():
        paddle.nn.initializer.Constant(2)(parameter)
    return model

def ones(width=2):
    return np.ones((8, width), "float32")

def broken():
    return 1 / 0

def loaded_as_distributed():
    paddle.distributed.save_state_dict(assigned().state_dict(), "weights")
    model = Line()
    paddle.distributed.load_state_dict(model.state_dict(), "weights")
    return model

def written():
    model = Line()
    with paddle.no_grad():
        for parameter in model.parameters():
            parameter.scale_(0.0, 2.0)
    return model
"""


@pytest.fixture(autouse=True)
def _job_with_factories():
    Path("job").mkdir()
    Path("job/mine.py").write_text(MODULE)
    Path("job/job.yaml").write_text(
        "Engine: {max_steps: 1}\nModel: {factory: 'mine:Line'}\nDistributed: {pp_degree: 2}\n"
        "Data: {Train: {dataset: {factory: 'mine:ones'}}}"
    )
    yield
    sys.modules.pop("mine", None)


def test_the_example_learns():
    keys = overriding("Engine.max_steps=30")
    curve = train_here("out", ROOT / "examples/spirals/job.yaml", *keys)
    assert curve[0] > 0.9 and metrics("out")[-1]["eval_loss"] < 0.3


@pytest.mark.parametrize(
    "factory", ["assigned", "loaded", "loaded_as_distributed", "written", "initialized"]
)
def test_training_starts_from_the_weights_that_a_factory_sets(factory):
    curve = train_here("out", "job/job.yaml", *overriding(f"Model.factory=mine:{factory}"))
    np.testing.assert_allclose(curve, [2 * 2 * (2 * 2 + 2) + 2])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("Model.factory=mine", "package.module:function"),
        ("Model.factory=theirs:Line", "there is no module 'theirs'"),
        ("Model.factory=mine:Lime", "did you mean 'Line'"),
        ("Model.factory=mine:ones", "must return a paddle.nn.Layer"),
        ("Model.factory=mine:broken", "mine.py:33"),
        ("Data.Train.dataset.args.widht=3", "did you mean 'width'"),
        ("Data.Train.dataset.args.width=3", "mine.py"),
        ("Data.Train.dataset.factory=builtins:list", "returned no samples"),
        ("Model.input_spec=[{shape: [2], dtype: float32}, {shape: []}]", "Line cannot be captured"),
    ],
)
def test_a_factorys_mistake_gives_status_2_and_its_cause(override, message):
    status, _, errors = run("train", "--one-process", "job/job.yaml", "-o", override)
    assert status == 2 and message in errors
