"""The same Qwen3 mixture in `transformers`: one rank of `mixture_speed.py`."""

from __future__ import annotations

import json
import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

RANKS = 2


class Trainer:
    def __init__(self, implementation, is_parallel, case, arrays):
        config = Qwen3MoeConfig(
            vocab_size=case["vocabulary"],
            hidden_size=case["width"],
            num_hidden_layers=case["layers"],
            num_attention_heads=case["heads"],
            num_key_value_heads=case["heads"] // 2,
            num_experts=case["experts"],
            num_experts_per_tok=case["top_k"],
            moe_intermediate_size=case["expert_width"],
            norm_topk_prob=True,
            rms_norm_eps=1e-5,
            use_cache=False,
            experts_implementation=implementation,
        )
        model = Qwen3MoeForCausalLM(config).train()
        for name, weight in model.named_parameters():
            array = torch.from_numpy(arrays[name.removeprefix("model.")])
            weight.data.copy_(array if array.ndim == 1 or "embed" in name else array.mT)
        rate, decay, self.clip_norm = case["settings"]
        self.optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay, fused=True)
        self.is_parallel, self.microbatches = is_parallel, case["microbatches"]
        self.model = (
            DistributedDataParallel(model, gradient_as_bucket_view=True) if is_parallel else model
        )
        self.batches = iter(torch.from_numpy(arrays["batches"]))

    def step(self):
        """Returns this rank's share of the loss."""
        own, total = next(self.batches).chunk(self.microbatches, 1), 0.0
        own = own[dist.get_rank() :: RANKS] if self.is_parallel else own
        for index, (tokens, labels) in enumerate(own, 1):
            with self.model.no_sync() if self.is_parallel and index < len(own) else nullcontext():
                loss = self.model(tokens, labels=labels, shift_labels=labels.contiguous()).loss
                (loss / len(own)).backward()
            total += loss.item() / self.microbatches
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_norm, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total


def main(folder, rank):
    """For each form named on a line of input, take a step and print its seconds and loss."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Gloo logs to the standard output.
    case, trainers = json.loads((folder / "case.json").read_text()), {}
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    for form in sys.stdin:
        implementation, layout = form.split()
        is_parallel = layout == "ranks"
        takes_part = is_parallel or rank == 0
        if takes_part and form not in trainers:
            arrays = np.load(folder / f"{rank}.npz")
            trainers[form] = Trainer(implementation, is_parallel, case, arrays)
        torch.set_num_threads(1 if is_parallel else RANKS)
        dist.barrier()
        started = time.perf_counter()
        loss = trainers[form].step() if takes_part else 0.0
        outcome = torch.tensor([(time.perf_counter() - started) * (rank == 0), loss])
        dist.all_reduce(outcome)
        print(json.dumps(outcome.tolist()), file=replies, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
