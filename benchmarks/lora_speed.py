"""Times a LoRA step on SmolLM2 here and under `peft`, in CPU seconds on one thread.

make test-transformers   # makes the environment
.venv-transformers/bin/python benchmarks/lora_speed.py

Both start from the same adapters, and take their steps in turn on the same full rows of tokens.
The losses must agree.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import numpy as np

from paddle_pp_passes.runtime.launch import tuning

CONFIG = Path(__file__).parents[1] / "configs/finetune_smollm2.yaml"
RATE, TOLERANCE = 1e-4, 2e-3


def their_step(config, weights):
    import peft
    import torch
    import transformers

    torch.set_num_threads(1)
    lora, load = config.Model.lora, transformers.AutoModelForCausalLM.from_pretrained
    targets = list(lora.target_modules) if lora.target_modules else "all-linear"
    settings = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=targets
    )
    model = peft.get_peft_model(
        load(config.Model.pretrained, dtype=torch.float32), settings
    ).train()
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for name, parameter in trained.items():
        key = name.removeprefix("base_model.model.model.").removesuffix(".default.weight")
        parameter.data = torch.tensor(weights[key].numpy().T.copy())
    optimizer = torch.optim.AdamW(trained.values(), RATE, weight_decay=0.0, fused=True)

    def step(tokens, labels):
        optimizer.zero_grad()
        labels = torch.tensor(labels)
        loss = model(torch.tensor(tokens), labels=labels, shift_labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
        return loss.item()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, help="after one that is not timed")
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("-o", action="append", default=[], help="a key of our job")
    arguments = parser.parse_args()
    import torch  # noqa: F401  # Before us, or `transformers` would not find it.

    import paddle_pp_passes as pp
    from paddle_pp_passes.training.config import load_config
    from paddle_pp_passes.training.setup import build_setup

    keys = "Model.lora=true", f"Optimizer={{lr: {RATE:f}, weight_decay: 0}}"
    keys += "Distributed.pp_degree=1", "Global.local_batch_size=1"
    keys += (f"Data.Train.dataset={{input_dir: null, max_seq_len: {arguments.length}}}",)
    config = load_config(CONFIG, [*keys, *arguments.o])
    setup = build_setup(config)
    pipe = pp.Pipeline(setup.model, setup.optimizer, setup.input_spec, **setup.keywords)
    steps = {"ours": pipe.step, "peft": their_step(config, pipe.state_dict())}

    seconds, rng = {name: [] for name in steps}, np.random.default_rng(0)
    for _ in range(arguments.steps + 1):
        row, losses = rng.integers(1000, size=(1, arguments.length + 1)), []
        for name, step in steps.items():
            started = time.process_time()
            losses.append(step(row[:, :-1], row[:, 1:]))
            seconds[name].append(time.process_time() - started)
        if abs(losses[0] - losses[1]) > TOLERANCE and not config.Model.lora.dropout:
            sys.exit(f"our loss is {losses[0]}, and peft's {losses[1]}")
    ours, theirs = (np.median(each[1:]) for each in seconds.values())
    print(f"ours {ours:.3f} s, peft {theirs:.3f} s: {theirs / ours:.2f} times as fast")
    sys.exit(int(ours > theirs))


if __name__ == "__main__":
    if "MALLOC_ARENA_MAX" not in os.environ:  # Both get a rank's allocator, and one thread.
        settings = tuning.rank_environment(os.cpu_count(), os.environ)
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | settings)
    main()
