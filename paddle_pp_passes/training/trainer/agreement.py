"""Making sure that all ranks run the same job, before a difference can make one wait for ever."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from paddle_pp_passes.errors import ConfigError, Error
from paddle_pp_passes.runtime.paddle_version import require_paddle
from paddle_pp_passes.training.schema import TrainingConfig

if TYPE_CHECKING:
    from paddle_pp_passes.runtime.transport.peers import Peers

_SECONDS_TO_TELL = 20.0
# Each machine may keep its files elsewhere; what they hold is compared instead.
_MAY_DIFFER = (
    "python_path",
    "output_dir",
    "ckpt_dir",
    "input_dir",
    "chat_template",
    "pretrained",
    "tokenizer",
    "schedule_mode",
    "args",
)


def check_same_config(config: TrainingConfig, facts: Mapping[str, Any]) -> Peers:
    """Meet the other ranks. Raises on all of them if their configs or their `facts` differ."""
    from paddle_pp_passes.runtime.transport.peers import Peers

    peers = Peers(config.pipeline_options().timeout)
    for rank, refusal in enumerate(peers.gather(None)):
        if refusal:
            raise ConfigError(f"rank {rank} cannot start: {refusal}")
    settings = config.settings().items()
    peers.check_agreement({k: v for k, v in settings if not {*k.split(".")} & {*_MAY_DIFFER}})
    peers.check_agreement(facts)
    return peers


@contextlib.contextmanager
def telling_other_machines() -> Iterator[None]:
    """Pass an error of this block to the ranks that wait in `check_same_config`.

    Paddle's launcher ends only its own machine's ranks when one of them fails.
    """
    try:
        yield
    except Error as error:
        if os.environ.get("PADDLE_NNODES", "1") != "1" and "PADDLE_TRAINER_ID" in os.environ:
            with contextlib.suppress(Error):
                require_paddle()
                from paddle_pp_passes.runtime.transport.peers import Peers

                Peers(_SECONDS_TO_TELL).gather(str(error))
        raise
