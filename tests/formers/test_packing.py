"""PaddleFormers' Llama on conversations: padded, trimmed and packed."""

from pathlib import Path

import pytest

from tests.formers.test_models import build
from tests.support.commands import losses, overriding, train_here
from tests.support.corpora import conversation, write_json_lines

JOB = f"""\
Global: {{local_batch_size: 6, micro_batch_size: 2}}
Engine: {{num_train_epochs: 2}}
Model: {{factory: '{__name__}:model', tokenizer: bytes}}
Data: {{Train: {{dataset: {{input_dir: chats.jsonl, chat_template: template, max_seq_len: 24}}}}}}
Optimizer: {{name: SGD, lr: 0.5}}
Distributed: {{pp_degree: 2}}
"""
PACKING = "Data.Train.dataset.packing=true"


def model(attention="flashmask"):
    return build("Llama", _attn_implementation=attention)


@pytest.fixture(autouse=True)
def _a_job_on_chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_json_lines("chats.jsonl", [conversation("12" * n, "345"[n % 3 :]) for n in range(1, 7)])
    Path("template").write_text("{% for m in messages %}{{ m.content }};{% endfor %}")
    Path("job.yaml").write_text(JOB)


def test_packed_and_trimmed_rows_train_like_padded_ones():
    fixed = "Model.input_spec=[{shape: [24], dtype: int64}, {shape: [24], dtype: int64}]"
    train_here("padded", "job.yaml", *overriding(fixed))
    assert train_here("trimmed", "job.yaml") == pytest.approx(losses("padded"), 1e-5)
    for attention in ("flashmask", "eager"):
        keys = overriding(PACKING, f"Model.args={{attention: {attention}}}")
        assert train_here(attention, "job.yaml", *keys) == pytest.approx(losses("padded"), 1e-5)
