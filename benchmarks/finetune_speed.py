"""Times fine-tuning on chats of mixed lengths, on 2 ranks here and under `transformers`.

make test-transformers   # makes the environment
.venv-transformers/bin/python benchmarks/finetune_speed.py

Both sides train the same model on the same samples, step by step in turn, and the other side is
idle meanwhile. Ours has the default settings. `transformers` has both cores, its fused attention
and fused AdamW, and each way of batching in turn. The losses must agree.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from paddle_pp_passes.runtime.launch import supervisor, tuning
from paddle_pp_passes.training.config import load_config
from paddle_pp_passes.training.data.datasets import load_data
from paddle_pp_passes.training.data.texts import builtin_text
from paddle_pp_passes.training.schema import TrainingConfig

CONFIG = Path(__file__).parents[1] / "configs/finetune_smollm2.yaml"
TOLERANCE = 2e-3
IGNORED = -100
RATE = 5e-5


def write_chats(file, tokenizer, shape):
    """Each has from 20 to 500 tokens, with the template's."""
    rng = np.random.default_rng(0)
    ids = tokenizer(" ".join(builtin_text()[:200_000].split()), verbose=False)["input_ids"]

    def chat(sizes):
        starts = rng.integers(len(ids) - 500, size=len(sizes))
        texts = [tokenizer.decode(ids[at : at + n]) for at, n in zip(starts, sizes, strict=True)]
        roles = ["system", *["user", "assistant"] * (len(sizes) // 2)]
        return [{"role": role, "content": t} for role, t in zip(roles, texts, strict=True)]

    lines = []
    while len(lines) < 256:
        if shape == "even":  # One exchange, of which the answer is any share.
            length, weights = rng.integers(20, 501), rng.dirichlet([2, 2])
        else:  # Mostly short, with several exchanges and long answers.
            length = np.exp(rng.uniform(np.log(20), np.log(500)))
            weights = rng.dirichlet([1, 4] * (1 + int(length) // 150))
        messages = chat([1, *(1 + weights * (length - 7 - 6 * len(weights))).astype(int)])
        if 20 <= len(tokenizer.apply_chat_template(messages)["input_ids"]) <= 500:
            lines.append(json.dumps({"messages": messages}))
    file.write_text("\n".join(lines))


def our_rank(request, report):
    """Takes a step whenever the main process writes to this rank's pipe."""
    from paddle_pp_passes.training.setup import build_setup
    from paddle_pp_passes.training.trainer.feeding import feeder_for

    config = TrainingConfig.model_validate(request["config"])
    data, size = load_data(config), config.global_batch_size
    feeder = feeder_for(config, data, build_setup(config))
    for step in range(request["steps"]):
        Path(request["folder"], f"{feeder.pipe.rank}.{step}").read_text()
        started = time.perf_counter()
        loss = feeder.step(data.train, step * size, size)
        report({"kind": "timed", "loss": loss, "seconds": time.perf_counter() - started})
    feeder.pipe.close()


def groups_of(way, samples):
    """The samples of each forward."""
    by_length = sorted(samples, key=lambda sample: len(sample[0]))
    if way == "sorted":
        return [by_length[first : first + 2] for first in range(0, len(samples), 2)]
    return [[each] for each in samples] if way == "single" else [samples]


class Theirs:
    def __init__(self, config):
        import torch
        import transformers

        self.torch = torch
        torch.set_num_threads(2)
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.model = load(config.Model.pretrained, dtype=torch.float32).train()
        settings = config.Optimizer
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(),
            lr=RATE,
            betas=(settings.beta1, settings.beta2),
            eps=settings.epsilon,
            weight_decay=0.0,
            fused=True,
        )

    def step(self, ways, samples):
        """The loss, and each way's seconds. All make the same gradients, so one update serves."""
        seconds = {}
        for way in ways:
            started = time.perf_counter()
            self.optimizer.zero_grad()
            labels = sum(int((each[1] != IGNORED).sum()) for each in samples)
            loss = sum(self.backward(way, group, labels) for group in groups_of(way, samples))
            seconds[way] = time.perf_counter() - started
        started = time.perf_counter()
        self.torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return loss, {way: own + time.perf_counter() - started for way, own in seconds.items()}

    def backward(self, way, group, count):
        torch = self.torch
        tokens, labels = ([torch.tensor(sample[n]) for sample in group] for n in (0, 1))
        given = {}
        if way == "flattened":
            given["position_ids"] = torch.cat([torch.arange(len(each)) for each in tokens])[None]
            tokens, labels = [torch.cat(tokens)], [torch.cat(labels)]
        # Padding at the end needs no mask, and without one attention takes its fastest kernel.
        tokens = torch.nn.utils.rnn.pad_sequence(tokens, True)
        labels = torch.nn.utils.rnn.pad_sequence(labels, True, IGNORED)
        given |= {"labels": labels, "shift_labels": labels, "num_items_in_batch": count}
        loss = self.model(tokens, use_cache=False, **given).loss
        loss.backward()
        return loss.item()


def main():
    ways = ["single", "sorted", "flattened", "padded"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="after one that is not timed")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--shape", choices=["even", "short"], default="even")
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways)
    parser.add_argument("-o", action="append", default=[], help="a key of our job")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = compare(arguments, Path(folder))
    totals = {name: sum(row[name] for row in rows[1:]) for name in rows[-1]}
    for name, seconds in totals.items():
        print(f"{name}: {seconds / arguments.steps:.2f} s a step")
    ratio = min(totals[way] for way in arguments.ways) / totals["ours"]
    print(f"ours is {ratio:.2f} times as fast as the best of transformers")
    sys.exit(ratio < 1.3)


def compare(arguments, folder):
    """For each step: the seconds of ours and of each way."""
    import transformers

    dataset = f"{{input_dir: {folder / 'chats.jsonl'}, max_seq_len: 512}}"
    keys = [f"Data.Train.dataset={dataset}", f"Global.local_batch_size={arguments.batch}"]
    keys += [f"Optimizer.lr={RATE:f}", "Optimizer.weight_decay=0"]
    config = load_config(CONFIG, [*keys, *arguments.o])
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.Model.pretrained)
    write_chats(folder / "chats.jsonl", tokenizer, arguments.shape)
    stream, size, theirs = load_data(config).train, config.global_batch_size, Theirs(config)
    steps, rows, reports = arguments.steps + 1, [], []
    pipes = [[folder / f"{rank}.{step}" for rank in (0, 1)] for step in range(steps)]
    for pipe in (pipe for pair in pipes for pipe in pair):
        os.mkfifo(pipe)

    def take_turn(event):
        reports.extend([event] if event["kind"] == "timed" else [])
        if len(reports) < 2:
            return
        step, ours = len(rows), max(each["seconds"] for each in reports)
        samples = list(map(stream.dataset.unpadded, stream.indices(step * size, size)))
        loss, seconds = theirs.step(arguments.ways if step else ["single"], samples)
        if abs(loss - event["loss"]) > TOLERANCE:
            sys.exit(f"step {step}: our loss is {event['loss']}, and theirs {loss}")
        rows.append({"ours": ours} | seconds)
        times = ", ".join(f"{name} {value:.2f} s" for name, value in rows[-1].items())
        tokens = sum(len(sample[0]) for sample in samples)
        print(f"step {step}: {tokens} tokens, loss {loss:.4f}; {times}", flush=True)
        reports.clear()
        for pipe in pipes[step + 1] if step + 1 < steps else ():
            pipe.write_text("")

    for pipe in pipes[0]:  # The first step waits for nothing.
        pipe.unlink()
        pipe.touch()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    request = {"config": config.to_dict(), "steps": steps, "folder": str(folder)}
    supervisor.run_ranks(
        f"{Path(__file__).stem}:our_rank",
        request,
        ranks=2,
        log_dir=folder / "logs",
        timeout=600,
        on_event=take_turn,
        device="cpu",
    )
    return rows


if __name__ == "__main__":
    if "MALLOC_ARENA_MAX" not in os.environ:  # PyTorch gets our allocator's settings too.
        settings = tuning.rank_environment(1, os.environ)
        allocator = {name: value for name, value in settings.items() if "MALLOC" in name}
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | allocator)
    main()
