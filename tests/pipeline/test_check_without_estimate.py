"""A right step passes `check`, whatever becomes of the predictions."""

import paddle
import pytest

from paddle_pp_passes.checking import figures
from tests.support.problems import MLP, vectors
from tests.support.reference import Problem


class Counted(MLP):
    def forward(self, x, y):
        repeats = (x[:, 0] > 0).astype("int64") + 1
        return super().forward(*(paddle.repeat_interleave(each, repeats, 0) for each in (x, y)))


COUNTED = Problem(lambda: Counted(depth=2), vectors).fixed()


@pytest.mark.ranks(2)
def test_sizes_that_depend_on_the_data():
    report = COUNTED.pipeline(dp_degree=2, accumulate_steps=1).check(*COUNTED.batch(2))
    assert [each.predicted_peak_bytes for each in report.ranks] == [None, None]
    assert all(each.measured_peak_bytes for each in report.ranks)
    assert "not predicted" in str(report) and "repeat_interleave" in str(report)


def test_predictions_that_raise(monkeypatch):
    def fail(*_):
        raise ValueError("a rule of Paddle's has failed")

    monkeypatch.setattr(figures, "estimate_step_time", fail)
    monkeypatch.setattr(figures, "estimate_memory", fail)
    report = COUNTED.pipeline(pp_degree=2, accumulate_steps=2).check(*COUNTED.batch(4))
    assert report.predicted_step_seconds is None and len(report.ranks) == 2
    assert str(report).count("a rule of Paddle's has failed") == 2
