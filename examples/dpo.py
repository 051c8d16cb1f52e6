"""Direct preference optimization, with the frozen reference inside the pipeline:

    python -m paddle.distributed.launch --nproc_per_node 2 examples/dpo.py --pp 2

The reference has no backward and no optimizer state, and the stages are cut by cost. To stay small,
the model is new and reads bytes.
"""

import argparse
import copy
import json
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import paddle_pp_passes as pp
from paddle_pp_passes.models.llama import Llama, LlamaConfig

LENGTH, BETA, IGNORED = 80, 0.1, -100


class DPO(nn.Layer):
    """`policy` is any model that maps tokens to logits."""

    def __init__(self, policy):
        super().__init__()
        self.policy, self.reference = policy, copy.deepcopy(policy)
        self.reference.eval()
        for parameter in self.reference.parameters():
            parameter.stop_gradient = True

    def forward(self, tokens, labels):
        """Both are [pairs, 2, length], with the chosen answer first."""
        reference = preference(self.reference, tokens, labels)
        margin = BETA * (preference(self.policy, tokens, labels) - reference)
        return {"loss": -F.log_sigmoid(margin).mean(), "margin": margin.mean()}


def preference(model, tokens, labels):
    """For each pair, the log of how much likelier the model finds the chosen answer."""
    logits = model(tokens.flatten(0, 1))
    losses = F.cross_entropy(logits, labels.flatten(0, 1), ignore_index=IGNORED, reduction="none")
    by_answer = losses.reshape([-1, 2, LENGTH]).sum(2)
    return by_answer[:, 1] - by_answer[:, 0]


def encode(prompt, answer):
    """Tokens and labels. Only the answer counts."""
    start, text = len(f"{prompt}\n".encode()), list(f"{prompt}\n{answer}\n".encode())
    tokens, labels = np.zeros(LENGTH, "int64"), np.full(LENGTH, IGNORED, "int64")
    tokens[: len(text)], labels[start - 1 : len(text) - 1] = text, text[start:]
    return tokens, labels


def load_pairs():
    lines = Path(__file__).with_name("preferences.jsonl").read_text("utf-8").splitlines()
    rows = map(json.loads, lines)
    pairs = np.array([[encode(r["prompt"], r[k]) for k in ("chosen", "rejected")] for r in rows])
    return pairs[:, :, 0], pairs[:, :, 1]


def build():
    paddle.seed(0)
    config = LlamaConfig(256, 32, 2, num_attention_heads=2, max_position_embeddings=LENGTH)
    model = DPO(Llama(config))
    return model, paddle.optimizer.AdamW(2e-3, epsilon=1e-4, parameters=model.policy.parameters())


def train(steps, **options):
    spec = paddle.static.InputSpec([None, 2, LENGTH], "int64")
    pipe = pp.Pipeline(*build(), [spec, spec], accumulate_steps=4, **options)
    tokens, labels = load_pairs()
    own = slice(pipe.dp_rank, None, options.get("dp_degree", 1))
    for step in range(1, steps + 1):
        loss = pipe.step(tokens[own], labels[own])
        if pipe.rank == 0:
            print(f"step {step}: loss {loss:.4f}, margin {pipe.metrics['margin']:.3f}")
    return pipe


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag, default in {"--pp": 2, "--dp": 1, "--mp": 1, "--steps": 20}.items():
        parser.add_argument(flag, type=int, default=default)
    given = parser.parse_args()
    train(given.steps, pp_degree=given.pp, dp_degree=given.dp, mp_degree=given.mp)
