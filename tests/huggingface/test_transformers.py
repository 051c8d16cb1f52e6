"""Tiny random models that `transformers` writes, trained here and read back there.

`make test-transformers` runs these, in an environment of its own.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.commands import Started, metrics, overriding, run, train_here

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

LENGTH, RATE = 40, 0.1
SIZES = {
    **{"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64},
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Small enough that each kind of scaling has pairs which it keeps, blends and slows.
SHORT = {"original_max_position_embeddings": 32, "rope_theta": 100.0}
MODELS = {
    "llama-tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama-3.1": ("llama", {"rope_parameters": LLAMA3 | SHORT, "head_dim": 16}),
    "llama-biases": (
        "llama",
        {
            **{"attention_bias": True, "mlp_bias": True},
            "rope_parameters": {"rope_type": "linear", "factor": 2.0},
        },
    ),
    "mistral": ("mistral", {"sliding_window": 5, "head_dim": 4, "rms_norm_eps": 0.1}),
    "qwen2-yarn": (
        "qwen2",
        {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 2} | SHORT},
    ),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "ernie4_5": ("ernie4_5", {"head_dim": 12, "use_bias": True}),
    "gpt2": ("gpt2", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role[0] }}>{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}{{ eos_token }}{% endgeneration %}"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
TRAIN = [["Hi", "Hello there"], ["2+2?", "4"], ["Où?", "Là", "Why?", "Because."], ["a", "b c d"]]
HELD_OUT = [["Up?", "Down"], ["One", "Two", "Three", "Four!"], ["x", "y"], ["Stop", "No, go on"]]
JOB = (
    *("Model.pretrained=source", "Global.local_batch_size=4", "Global.micro_batch_size=1"),
    f"Data.Train.dataset={{input_dir: train.jsonl, max_seq_len: {LENGTH}}}",
    "Data.Eval.dataset.input_dir=held_out.jsonl",
    "Engine={max_steps: 1, eval_freq: 1, eval_iters: 1, save_load: {output_dir: out}}",
    f"Optimizer={{name: SGD, lr: {RATE}}}",
    "Distributed.pp_degree=2",
)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.yaml").write_text("Global: {seed: 1}")


def conversations(turns):
    roles = ("user", "assistant")
    return [[{"role": roles[n % 2], "content": t} for n, t in enumerate(each)] for each in turns]


def write_source(name, dtype, **saving):
    """`name` is one of `MODELS`, or like their values."""
    model_type, settings = MODELS[name] if isinstance(name, str) else name
    torch.manual_seed(0)
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(["Hello there"], 270)
    if name != "llama-biases":  # As in many chat models, it is the token that ends each turn.
        settings = settings | {"pad_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():  # Biases and norms too, which start out constant.
        weight.data += 0.2 * torch.randn_like(weight)
    for key, bias in model.named_buffers():
        bias += 0.2 * torch.randn_like(bias) * key.endswith("correction_bias")
    model.to(dtype).save_pretrained("source", **saving)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained("source")
    for file, turns in (("train.jsonl", TRAIN), ("held_out.jsonl", HELD_OUT)):
        lines = (json.dumps({"messages": each}) for each in conversations(turns))
        Path(file).write_text("\n".join(lines))


def load(folder, **options):
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(problems.values())
    return model


def loss_on(model, folder, turns):
    """Over the assistant's tokens of one padded batch, with the tokenizer in `folder`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer.apply_chat_template(
        conversations(turns), padding=True, return_assistant_tokens_mask=True, return_tensors="pt"
    )
    labels = batch["input_ids"].where(batch.pop("assistant_masks") == 1, -100)
    return model(**batch, labels=labels).loss


def assert_agrees_with_transformers():
    (line,) = metrics("out")
    assert run("export", "out", "exported", "--format", "hf")[::2] == (0, "")
    source, exported = load("source", dtype=torch.float32), load("exported")
    loss = loss_on(source, "source", TRAIN)
    assert line["loss"] == pytest.approx(loss.item(), abs=1e-4)
    held_out = loss_on(exported, "exported", HELD_OUT).item()
    assert line["eval_loss"] == pytest.approx(held_out, abs=1e-4)
    assert abs(line["eval_loss"] - line["eval_loss_before"]) > 1e-2

    loss.backward()
    for (key, before), after in zip(source.named_parameters(), exported.parameters(), strict=True):
        gradient = ((before - after) / RATE).detach()
        np.testing.assert_allclose(gradient, before.grad, rtol=1e-3, atol=2e-5, err_msg=key)


@pytest.mark.parametrize("name", MODELS)
def test_losses_and_gradients(name):
    write_source(name, torch.bfloat16, max_shard_size="20KB")
    assert len(list(Path("source").glob("model-*.safetensors"))) > 1
    train_here("out", "job.yaml", *overriding(*JOB))
    assert_agrees_with_transformers()


def test_a_config_in_the_style_of_transformers_4():
    write_source("llama-3.1", torch.float16)
    config = json.loads(Path("source/config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    config["torch_dtype"] = config.pop("dtype")
    Path("source/config.json").write_text(json.dumps(config))
    train_here("out", "job.yaml", *overriding(*JOB))
    assert_agrees_with_transformers()


@pytest.mark.parametrize("layout", ["pp_degree: 2", "pp_degree: 1, mp_degree: 2"])
def test_on_two_processes(layout):
    write_source("qwen3", torch.float32)
    keys = overriding(*JOB, f"Distributed={{{layout}}}")
    with Started(Path.cwd(), "-m", "paddle_pp_passes", "train", "job.yaml", *keys) as job:
        result = job.result()
    assert result.status == 0, result.errors
    assert_agrees_with_transformers()


@pytest.mark.parametrize(
    "model",
    [
        "{name: GPT, vocab_size: 250, vocab_size_divisible_unit: 128}",
        "{name: Llama, num_key_value_heads: 2, rope_theta: 50}",
        "{name: Llama, tie_word_embeddings: true}",
    ],
)
def test_a_model_trained_from_scratch_on_bytes(model):
    text = "Grüße , aus\tder Küche\n"
    Path("text").write_text(text, encoding="utf-8")
    keys = (
        f"Model={model}",
        "Model={hidden_size: 32, num_layers: 2, initializer_range: 0.2}",
        f"Data.Train.dataset={{input_dir: text, max_seq_len: {len(text.encode()) - 1}}}",
        "Engine={max_steps: 2, save_load: {save_steps: 1}}",
    )
    _, second = train_here("out", "job.yaml", *overriding(*keys))
    assert run("export", "out/step-000001", "exported", "--format", "hf")[::2] == (0, "")
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    assert bytes(ids[0].tolist()) == text.encode() and tokenizer.decode(ids[0]) == text
    logits = load("exported")(ids[:, :-1]).logits
    expected = torch.nn.functional.cross_entropy(logits[0], ids[0, 1:]).item()
    assert second == pytest.approx(expected, abs=1e-4)
