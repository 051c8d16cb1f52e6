import os

import pytest

from paddle_pp_passes.errors import ConfigError, DataError
from paddle_pp_passes.training.config import load_config
from paddle_pp_passes.training.trainer.agreement import check_same_config, telling_other_machines

pytestmark = pytest.mark.ranks(2)


def own_rank():
    return int(os.environ["PADDLE_TRAINER_ID"])


def test_ranks_may_differ_in_their_paths_and_in_nothing_else():
    check_same_config(load_config(None, [f"Data.Train.dataset.input_dir=disk{own_rank()}"]), {})
    with pytest.raises(ConfigError, match=r"Engine\.max_steps is 5 on one and 6 on the other"):
        check_same_config(load_config(None, [f"Engine.max_steps={5 + own_rank()}"]), {})
    with pytest.raises(ConfigError, match="the first batch is 0 on one and 1"):
        check_same_config(load_config(), {"the first batch": own_rank()})


def test_a_rank_that_cannot_start_tells_the_other_machines_why(monkeypatch):
    monkeypatch.setenv("PADDLE_NNODES", "2")
    if own_rank() == 0:
        with pytest.raises(ConfigError, match="rank 1 cannot start: no data"):
            check_same_config(load_config(), {})
    else:
        with pytest.raises(DataError), telling_other_machines():
            raise DataError("no data")
