"""PaddleFormers' files for SFT train on virtual GPUs, and their exports give the held-out loss."""

import random
import re
from pathlib import Path

import pytest

from tests.support.commands import ROOT, Started, metrics, run
from tests.support.corpora import write_json_lines
from tests.support.gpus import TOOL, require_virtual_gpus

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

PUBLIC = ROOT.parent / "shared/data/formers_jobs"
PATHS_AND_SIZES = {
    **{"model_name_or_path": "base", "output_dir": "out", "max_seq_len": 64},
    **{"train_dataset_path": "train.jsonl", "eval_dataset_path": "eval.jsonl"},
}
# In the older keys, with two replicas, and with LoRA by default.
OWN = """\
model_name_or_path:
output_dir:
train_dataset_path:
eval_dataset_path:
max_seq_len:
template: qwen3
evaluation_strategy: epoch
per_device_train_batch_size: 2
learning_rate: 1e-3
pipeline_parallel_degree: 2
sharding: stage2
sharding_parallel_degree: 2
recompute: true
"""
TURN = "<|im_start|>{}\n{}<|im_end|>\n"


def write_inputs():
    """Returns the held-out records."""
    words, draw = ["one", "two", "three", "four"], random.Random(0)
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(
        [" ".join(["user", "assistant", *words])], 300
    )
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained("base")
    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        **{"vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
        **{"tie_word_embeddings": True, "initializer_range": 0.05},
    )
    transformers.Qwen3ForCausalLM(config).to(torch.bfloat16).save_pretrained("base")
    records = [
        {key: [" ".join(draw.choices(words, k=draw.randint(1, 6)))] for key in ("src", "tgt")}
        for _ in range(207)
    ]
    write_json_lines("train.jsonl", records[7:])
    write_json_lines("eval.jsonl", records[:7])
    return records[:7]


def loss_on(model, records):
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained("base"), 0.0, 0
    for record in records:
        prompt = TURN.format("user", record["src"][0]) + "<|im_start|>assistant\n"
        answer = f"<think>\n\n</think>\n\n{record['tgt'][0]}<|im_end|>\n"
        asked, learned = (tokenizer.encode(text) for text in (prompt, answer))
        labels = torch.tensor([[-100] * len(asked) + learned])
        total += model(torch.tensor([asked + learned]), labels=labels).loss.item() * len(learned)
        count += len(learned)
    return total / count


@pytest.mark.virtual_gpu
@pytest.mark.timeout(500)
@pytest.mark.parametrize("name", ["own", "sft_full", "sft_full_tp_pp", "sft_lora_tp_pp"])
def test_the_exports_give_the_last_held_out_loss(name, tmp_path, monkeypatch):
    if name != "own" and not PUBLIC.is_dir():
        pytest.skip("the public job files are not beside the checkout")
    require_virtual_gpus()
    monkeypatch.chdir(tmp_path)
    held_out = write_inputs()
    text = OWN if name == "own" else (PUBLIC / f"{name}.yaml").read_text()
    for key, value in PATHS_AND_SIZES.items():
        text = re.sub(rf"(?m)^{key}:.*", f"{key}: {value}", text)
    Path("job.yaml").write_text(text)
    train = "python", "-m", "paddle_pp_passes", "train", "job.yaml"
    with Started(tmp_path, TOOL, *train) as started:
        result = started.result(400)
    assert result.status == 0, result

    load, lines = transformers.AutoModelForCausalLM.from_pretrained, metrics("out")
    assert run("export", "out", "hf", "--format", "hf").status == 0
    models = [load("hf")]
    if "full" not in name:
        assert run("export", "out", "adapter", "--format", "peft").status == 0
        models.append(peft.AutoPeftModelForCausalLM.from_pretrained("adapter"))
    before, after = lines[0]["eval_loss_before"], lines[-1]["eval_loss"]
    found = [loss_on(model, held_out) for model in models]
    print(f"{name}: {len(lines)} steps, {before} to {after}; the exports give {found}")
    # Ours is computed in bfloat16. The run must move the loss by far more than that does.
    assert found == pytest.approx([after] * len(models), abs=3e-3)
    assert before - after > 1.5e-2
