"""As a rank of a launch: runs `paddle-pp COMMAND job.yaml` in each folder, for each command.

Each rank notes there which of the pretrained tensors it read for training.
"""

import json
import os
import sys
from pathlib import Path

from paddle_pp_passes.models.pretrained import weights
from tests.support import gpus
from tests.support.commands import run

commands, *folders = sys.argv[1:]
names, read = [], weights._StoredTensor.read
weights._StoredTensor.read = lambda tensor: names.append(tensor.name) or read(tensor)
for folder in [Path(each).resolve() for each in folders]:
    os.chdir(folder)
    for command in commands.split(","):
        names.clear()
        result = run(command, "job.yaml")
        assert result.status == 0, (folder.name, command, result.output, result.errors)
        if command == "train":
            Path(f"read-{os.environ['PADDLE_TRAINER_ID']}.json").write_text(json.dumps(names))
        gpus.fail_on_faults()
