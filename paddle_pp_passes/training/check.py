"""`Pipeline.check` for a job, on its first batch."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable
from typing import Any

from paddle_pp_passes.runtime.launch.rank_process import RankEvent, Report
from paddle_pp_passes.training.run import (
    check_machine,
    prepare_inputs,
    run_on_new_ranks,
)
from paddle_pp_passes.training.schema import TrainingConfig
from paddle_pp_passes.training.trainer.agreement import check_same_config, telling_other_machines


def check_job(config: TrainingConfig, tell: Callable[[str], None], is_rank: bool) -> None:
    """Start the ranks, unless this process is one of them, or all."""

    def show(event: RankEvent) -> None:
        if event["kind"] == "checked":
            tell(event["text"])

    with telling_other_machines():
        check_machine(config, is_rank)
        prepare_inputs(config, show)
    if is_rank:
        check_rank(config.to_dict(), show)
    else:
        run_on_new_ranks(f"{__name__}:check_rank", config.to_dict(), config, show)


def check_rank(settings: dict[str, Any], report: Report) -> None:
    import paddle

    from paddle_pp_passes.training.data.datasets import load_data
    from paddle_pp_passes.training.setup import build_setup
    from paddle_pp_passes.training.trainer.feeding import feeder_for

    config = TrainingConfig.model_validate(settings)
    with telling_other_machines():
        paddle.seed(config.Global.seed)
        data, setup = load_data(config), build_setup(config)
    check_same_config(config, {})
    feeder = feeder_for(config, data, setup)
    pipe = feeder.pipe
    report({"kind": "alive"})
    with contextlib.redirect_stdout(io.StringIO()):  # The command prints the report.
        result = feeder.check(data.train, 0, config.global_batch_size)
    if pipe.rank == 0:
        report({"kind": "checked", "text": str(result)})
    pipe.close()
