"""The peak memory and the speed of tokenizing conversations, by the file's format and size.

    python benchmarks/record_files.py [--megabytes 10 1000] [--formats .jsonl .parquet .json .csv]
    python benchmarks/record_files.py --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --megabytes 10

Each file is opened in a new process, which then draws 16 samples. Parquet is one row group, neither
compressed nor dictionary-coded. Without --tokenizer the tokens are bytes, which keeps the run
short. With it, the same conversations also go through `apply_chat_template` of `transformers`.
"""

from __future__ import annotations

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet

sys.path.insert(0, str(Path(__file__).parents[1]))
from paddle_pp_passes.training.data.texts import builtin_text

OURS = """
import re, sys, time
from tests.support.corpora import open_data
from paddle_pp_passes.models.pretrained.tokenizer import import_transformers
import_transformers().AutoTokenizer
started = time.process_time()
data = open_data(*sys.argv[1:], length=8192)
data.train.batch(0, 16)
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
count = len(data.sources[0].dataset)
print(f"{count} conversations, {time.process_time() - started:.1f} s of CPU, {peak:.0f} MiB")
"""
THEIRS = """
import json, sys, time
from transformers import AutoTokenizer
started = time.process_time()
tokenizer = AutoTokenizer.from_pretrained(sys.argv[2])
for line in open(sys.argv[1]):
    tokenizer.apply_chat_template(json.loads(line)["messages"])
print(f"{time.process_time() - started:.1f} s of CPU, without labels")
"""


def conversations(nbytes: int, turn: int) -> Iterator[dict[str, list[dict[str, str]]]]:
    text, draw = builtin_text().encode("ascii", "ignore").decode(), random.Random(0)
    while nbytes > 0:
        messages = []
        for role in ("user", "assistant") * draw.randint(1, 3):
            start, size = draw.randrange(len(text) - 2 * turn), draw.randint(turn // 4, 2 * turn)
            messages.append({"role": role, "content": text[start : start + size].strip() + "."})
            nbytes -= size
        yield {"messages": messages}


def write(file: Path, rows: Iterator[dict[str, list[dict[str, str]]]]) -> None:
    if file.suffix == ".parquet":
        table = pyarrow.Table.from_pylist(list(rows))
        options = {"compression": "none", "use_dictionary": False, "row_group_size": len(table)}
        pyarrow.parquet.write_table(table, file, **options)
        return
    with file.open("w", newline="") as stream:
        if file.suffix == ".csv":
            csv.writer(stream).writerow(["messages"])
            csv.writer(stream).writerows([json.dumps(row["messages"])] for row in rows)
        elif file.suffix == ".json":
            stream.writelines(f"{',' if n else '['}{json.dumps(row)}" for n, row in enumerate(rows))
            stream.write("]")
        else:
            stream.writelines(json.dumps(row) + "\n" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[10, 1000])
    parser.add_argument("--formats", nargs="+", default=[".jsonl", ".parquet"])
    parser.add_argument("--turn", type=int, default=1200, help="about its characters")
    parser.add_argument("--tokenizer")
    arguments = parser.parse_args()
    keys = ["Data.Train.dataset.chat_template=qwen3_nothink"]
    if arguments.tokenizer:
        keys = [f"Model.pretrained={arguments.tokenizer}", "Model.vocab_size="]
    for suffix in arguments.formats:
        for size in arguments.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                write(
                    file := Path(folder, f"chats{suffix}"),
                    conversations(size * 10**6, arguments.turn),
                )
                runs = {f"{suffix}, {file.stat().st_size / 1e6:.0f} MB": [OURS, file, *keys]}
                if arguments.tokenizer and suffix == ".jsonl":
                    runs["transformers"] = [THEIRS, file, arguments.tokenizer]
                environment = os.environ | {"PADDLE_PP_CACHE": folder, "PYTHONWARNINGS": "ignore"}
                for title, command in runs.items():
                    print(f"{title:20}", end="", flush=True)
                    command = [sys.executable, "-c", *command]
                    subprocess.run(command, cwd=sys.path[0], env=environment, check=True)


if __name__ == "__main__":
    main()
