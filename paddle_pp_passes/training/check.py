"""`Pipeline.check` for a job, on its first batch."""

from __future__ import annotations

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

from paddle_pp_passes.runtime.launch import supervisor
from paddle_pp_passes.runtime.launch.rank_process import Report
from paddle_pp_passes.training.run import check_this_process, prepare_inputs
from paddle_pp_passes.training.schema import JobConfig
from paddle_pp_passes.training.trainer.agreement import check_same_job, telling_other_machines


def check_on_new_ranks(config: JobConfig, show: Report) -> None:
    options = config.pipeline_options()
    supervisor.check_machine(options.world_size, options.device)
    prepare_inputs(config, show)
    with tempfile.TemporaryDirectory(prefix="paddle-pp-logs-") as logs:
        supervisor.run_ranks(
            f"{__name__}:check_rank",
            config.to_dict(),
            ranks=options.world_size,
            log_dir=Path(logs),
            timeout=options.timeout,
            on_event=show,
            device=options.device,
        )


def check_in_this_process(config: JobConfig, show: Report) -> None:
    """Be the rank that a launcher made this process, or without a launcher be all ranks."""
    with telling_other_machines():
        check_this_process(config)
        prepare_inputs(config, show)
    check_rank(config.to_dict(), show)


def check_rank(settings: dict[str, Any], report: Report) -> None:
    import paddle

    from paddle_pp_passes.training.data.datasets import load_data
    from paddle_pp_passes.training.job import build_job
    from paddle_pp_passes.training.trainer.feeding import feeder_for

    config = JobConfig.model_validate(settings)
    with telling_other_machines():
        paddle.seed(config.Global.seed)
        data, job = load_data(config), build_job(config)
    check_same_job(config, {})
    feeder = feeder_for(config, data, job)
    pipe = feeder.pipe
    report({"kind": "alive"})
    with contextlib.redirect_stdout(io.StringIO()):  # The command prints the report.
        result = feeder.check(data.train, 0, config.global_batch_size)
    if pipe.rank == 0:
        report({"kind": "checked", "text": str(result)})
    pipe.close()
