"""Pretrained Llamas and their kin. tests/huggingface holds their numbers against `transformers`."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

import paddle_pp_passes as pp
from paddle_pp_passes.errors import CheckpointError
from paddle_pp_passes.models.pretrained import Pretrained, weights
from paddle_pp_passes.models.pretrained.tokenizer import Tokenizer
from paddle_pp_passes.training.config import load_config
from paddle_pp_passes.training.setup import build_setup
from tests.support.pretrained import write_config, write_llama

ml_dtypes = pytest.importorskip("ml_dtypes")


def built(folder="llama", *keys):
    overrides = [f"Model.pretrained={folder}", "Data.Train.dataset.max_seq_len=6", *keys]
    return build_setup(load_config(overrides=overrides, warn=lambda _: None))


def loaded_weights():
    model = built().model
    for parameter in model.parameters():
        parameter.initialize()
    return {key: tensor.numpy() for key, tensor in model.state_dict().items()}


def test_bfloat16_shards_are_read_exactly():
    stored = write_llama(Path("llama"), dtype=ml_dtypes.bfloat16, shards=3)
    found = loaded_weights()
    assert len(found) == len(stored)
    for name, array in stored.items():
        expected = array.T if "_proj" in name or "lm_head" in name else array
        np.testing.assert_array_equal(found[name.removeprefix("model.")], expected.astype("f4"))


@pytest.mark.parametrize("names", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]])
def test_a_tied_head_is_stored_under_either_name_or_both(names):
    stored = write_llama(Path("llama"), tie_word_embeddings=True)
    table, _ = stored.pop("model.embed_tokens.weight"), stored.pop("lm_head.weight")
    save_file(stored | {f"{name}.weight": table for name in names}, "llama/model.safetensors")
    np.testing.assert_array_equal(loaded_weights()["embed_tokens.weight"], table)


def test_a_tied_head_that_differs_is_refused():
    write_llama(Path("llama"), tie_word_embeddings=True)
    with pytest.raises(CheckpointError, match=r"lm_head\.weight differs from model\.embed_tokens"):
        loaded_weights()


@pytest.mark.parametrize("pad", [255, -1])
def test_the_padding_tokens_row_is_looked_up_and_gets_no_gradient(pad):
    def loss_and_gradient():
        model = built().model
        for parameter in model.parameters():
            parameter.initialize()
        tokens = paddle.to_tensor([[1, 255, 2, 255, 3, 4]])
        (loss := model(tokens, tokens)).backward()
        return float(loss), model.embed_tokens.weight.grad.numpy()

    write_llama(Path("llama"))
    loss, gradient = loss_and_gradient()
    assert gradient[255].any()
    gradient[255] = 0
    write_config(Path("llama"), pad_token_id=pad)
    np.testing.assert_equal(loss_and_gradient(), (loss, gradient))


@pytest.mark.ranks(2)
def test_a_rank_reads_only_its_own_tensors(monkeypatch):
    stored = write_llama(Path("llama"))
    names, read = [], weights._StoredTensor.read
    monkeypatch.setattr(weights._StoredTensor, "read", lambda t: names.append(t.name) or read(t))
    job = built("llama", "Distributed={pp_degree: 2, pipeline: {split_points: [layers.1]}}")
    assert not names
    pipe = pp.Pipeline(job.model, job.optimizer, job.input_spec, **job.keywords)
    pipe.step(*np.ones((2, job.options.accumulate_steps * job.input_spec[0].shape[0], 6), "i8"))
    is_first = paddle.distributed.get_rank() == 0
    own = [name for name in stored if is_first == ("embed" in name or "layers.0" in name)]
    assert sorted(names) == sorted(own)
    pipe.close()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma"}, "model_type 'gemma'.*takes gpt2, llama, mistral, qwen2, qwen3"),
        ({"hidden_act": "gelu"}, "not a plain Llama: its hidden_act is 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "its quantization_config is"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "its auto_map is"),
        ({"partial_rotary_factor": 0.5}, "its partial_rotary_factor is 0.5"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type is 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 1}}, "rope_scaling.mscale is"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "llama3 needs low_freq_factor"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "Qwen 2: its use_sliding_window"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"]}, "its layer_types.0 is"),
        ({"model_type": "qwen2"}, r"lack the tensor layers\.0\.self_attn\.q_proj\.bias"),
        ({"num_key_value_heads": 4}, r"has the shape \[8, 16\], but config.json implies \[16, 16"),
        ({"num_hidden_layers": 0}, "num_hidden_layers 0; it should be greater than 0"),
        ({"num_hidden_layers": 10**9}, "1000000000 layers, and its weights only 21 tensors"),
        ({"max_position_embeddings": 4}, "more than the 4 positions"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(settings, message):
    write_llama(Path("llama"))
    write_config(Path("llama"), **settings)
    with pytest.raises(pp.Error, match=message):
        built()


def test_a_missing_shard_and_an_integer_tensor_are_named():
    stored = write_llama(Path("llama"), shards=2)
    Path("llama/model-1.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"has no model-1\.safetensors"):
        built()
    save_file(stored | {"lm_head.weight": np.zeros((256, 16), "i1")}, "llama/model.safetensors")
    with pytest.raises(CheckpointError, match=r"lm_head\.weight is I8"):
        built()


def test_special_tokens_and_the_chat_template_come_from_the_tokenizers_files():
    pytest.importorskip("tokenizers")
    write_llama(Path("llama"))
    templates = [{"name": "tools", "template": "T"}, {"name": "default", "template": "D"}]
    settings = {"eos_token": {"content": "<0x0A>"}, "add_bos_token": True}
    Path("llama/tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": templates})
    )
    tokenizer = Tokenizer("llama")
    assert (tokenizer.special_tokens, tokenizer.eos_id) == ({"eos_token": "<0x0A>"}, 10)
    assert tokenizer.chat_template == "D"
    Path("llama/chat_template.jinja").write_text("F")
    assert Tokenizer("llama").chat_template == "F"


@pytest.mark.parametrize("status", [404, None], ids=["a mirror", "offline"])
def test_files_that_the_hub_does_not_give(status, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    write_llama(Path("hub"), shards=2)

    def download(_, name):
        if Path("hub", name).exists():
            return Path("hub", name)
        cause = OSError()
        cause.response = status and SimpleNamespace(status_code=status)
        raise hub.errors.LocalEntryNotFoundError("no answer") from cause

    monkeypatch.setattr(hub, "hf_hub_download", download)
    source = Pretrained(f"test/whole-{status}")
    source.fetch()
    assert Tokenizer(f"test/whole-{status}").chat_template is None
    Path("hub/model.safetensors.index.json").unlink()
    with pytest.raises(CheckpointError, match="pickled" if status else "name and the network"):
        Pretrained(f"test/without-weights-{status}").fetch()
