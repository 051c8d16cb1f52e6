"""As a rank of a launch: trains, and perhaps checks, the job whose keys each folder has.

Each rank notes there which of the pretrained tensors it read for training.
"""

import json
import os
import sys
from pathlib import Path

from paddle_pp_passes.models.pretrained import weights
from paddle_pp_passes.training.check import check_job
from paddle_pp_passes.training.config import load_config
from paddle_pp_passes.training.run import train_job
from tests.support import gpus

commands, *folders = sys.argv[1:]
names, read = [], weights._StoredTensor.read
weights._StoredTensor.read = lambda tensor: names.append(tensor.name) or read(tensor)
for folder in [Path(each).resolve() for each in folders]:
    os.chdir(folder)
    config = load_config(Path("../job.yaml"), json.loads(Path("keys.json").read_text()))
    names.clear()
    train_job(config, lambda _: None, is_rank=True, overwrite=False, trace=None)
    Path(f"read-{os.environ['PADDLE_TRAINER_ID']}.json").write_text(json.dumps(names))
    if "check" in commands:
        check_job(config, Path("checked.txt").write_text, is_rank=True)
    gpus.fail_on_faults()
