"""A job whose factory loads a PaddleFormers model."""

from pathlib import Path

import numpy as np
import paddle
import pytest

from tests.formers.test_models import PLAIN, build, padded_batch
from tests.support.commands import Started, losses, train_here

FACTORIES = """\
import numpy as np
from paddleformers.transformers import LlamaForCausalLM

def model():
    return LlamaForCausalLM.from_pretrained("saved", dtype="float32")

def data():
    arrays = np.load("batch.npz")
    return list(zip(arrays["input_ids"], arrays["labels"]))
"""
JOB = """\
Global: {local_batch_size: 2, micro_batch_size: 1}
Engine: {max_steps: 1}
Model:
  factory: 'formers_job:model'
Distributed: {pp_degree: 2}
Data: {Train: {dataset: {factory: 'formers_job:data'}}}
"""


@pytest.mark.parametrize("processes", [1, 2])
def test_training_starts_from_the_pretrained_weights(tmp_path, monkeypatch, processes):
    monkeypatch.chdir(tmp_path)
    batch = {name: array[:2] for name, array in padded_batch().items()}
    np.savez("batch.npz", **batch)
    build("Llama").save_pretrained("saved")
    Path("formers_job.py").write_text(FACTORIES)
    Path("job.yaml").write_text(JOB)
    loss = build("Llama", **PLAIN)(**{k: paddle.to_tensor(v) for k, v in batch.items()})[0]
    if processes == 1:
        train_here("output", "job.yaml")
    else:
        with Started(tmp_path, "-m", "paddle_pp_passes", "train", "job.yaml") as job:
            status, _, errors = job.result()
        assert status == 0, errors
    assert losses("output") == pytest.approx([float(loss)], rel=1e-5)
