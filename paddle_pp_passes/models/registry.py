"""The built-in models, by the names that `Model.name` takes. Importing this needs no Paddle.

The model `Name` is the file `models/name.py`, with a dataclass `NameConfig` whose fields are keys
of a job's Model section, and a layer `Name(config)` that maps tokens and labels to the loss.
It also takes `position_ids`, as in `documents.py`, and `labelled`, as in `loss.py`.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import paddle

NAMES = ("GPT", "Llama")

# The label of a position that is left out of the loss, such as padding.
IGNORE_INDEX = -100


def config_class(name: str) -> type[Any]:
    return getattr(importlib.import_module(_module(name)), f"{name}Config")


def model_class(name: str) -> type[paddle.nn.Layer]:
    return getattr(importlib.import_module(_module(name)), name)


def _module(name: str) -> str:
    return f"paddle_pp_passes.models.{name.lower()}"
