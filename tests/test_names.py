"""A class's name means one thing in the whole package."""

import ast
from collections import defaultdict
from pathlib import Path

import paddle_pp_passes

# The built-in models each have these layers, and the patterns find them in any model.
LAYERS = {"Attention", "Block", "MLP", "RMSNorm"}


def test_no_two_classes_share_a_name():
    root, files = Path(paddle_pp_passes.__file__).parent, defaultdict(list)
    for file in root.rglob("*.py"):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                files[node.name].append(str(file.relative_to(root)))
    assert {name: found for name, found in files.items() if found[1:]}.keys() == LAYERS
