"""What an export makes of a checkpoint's adapters: merged weights, or `peft`'s files."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from paddle_pp_passes.models.pretrained.family import ModelFamily, StoredAs
from paddle_pp_passes.runtime.checkpoint.tensor_files import LazyArray
from paddle_pp_passes.training.schema import LoRASection


class Adapters:
    def __init__(
        self,
        section: LoRASection,
        shapes: Mapping[str, tuple[int, ...]],
        read: Callable[[str], np.ndarray],
    ) -> None:
        """`shapes` has the keys of the adapted model's state, and `read` takes any of them."""
        self._section, self._shapes, self._read = section, shapes, read
        self._layers = [key.removesuffix(".lora_B") for key in shapes if key.endswith(".lora_B")]

    def merged(self, key: str) -> np.ndarray:
        """A weight of the plain model that computes what the adapted one does."""
        if (layer := key.removesuffix(".weight")) not in self._layers:
            return self._read(key)
        change = self._read(f"{layer}.lora_A") * self._section.scale @ self._read(f"{layer}.lora_B")
        return np.add(change, self._read(key), out=change)

    def for_peft(
        self, family: ModelFamily, base: str
    ) -> tuple[dict[str, Any], dict[str, LazyArray]]:
        """The content of adapter_config.json, and the tensors."""
        modules: dict[str, dict[str, StoredAs]] = {}
        for layer in self._layers:
            layout = family.stored_as(f"{layer}.weight")
            modules.setdefault(family.layer_name(layer), {})[layer] = layout
        tensors: dict[str, LazyArray] = {}
        section, float32 = self._section, np.dtype("float32")
        for name, parts in modules.items():
            layer, layout = next(iter(parts.items()))
            inputs, width = self._shapes[f"{layer}.weight"]
            down, up = (section.rank, inputs), (width * layout.parts, section.rank)
            prefix = f"base_model.model.{name}"
            tensors |= {
                f"{prefix}.lora_A.weight": LazyArray(down, float32, self._down(layer)),
                f"{prefix}.lora_B.weight": LazyArray(
                    up, float32, functools.partial(self._up, parts, up)
                ),
            }
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": section.rank,
            "lora_alpha": int(section.alpha) if section.alpha.is_integer() else section.alpha,
            "lora_dropout": section.dropout,
            "use_rslora": section.rslora,
            "target_modules": list(modules),
            "fan_in_fan_out": not layout.transposed,
            "bias": "none",
            "inference_mode": True,
        }
        return config, tensors

    def _down(self, layer: str) -> Callable[[], np.ndarray]:
        return lambda: self._read(f"{layer}.lora_A").T

    def _up(self, parts: Mapping[str, StoredAs], shape: tuple[int, int]) -> np.ndarray:
        """With zeros for those parts of a packed layer that have no adapter."""
        packed = np.zeros(shape, np.float32)
        for layer, layout in parts.items():
            np.split(packed, layout.parts)[layout.part][:] = self._read(f"{layer}.lora_B").T
        return packed
