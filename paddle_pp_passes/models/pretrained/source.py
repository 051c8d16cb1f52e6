"""A pretrained model, as a job sees it. Importing this needs no Paddle."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from paddle_pp_passes.errors import CheckpointError
from paddle_pp_passes.models.pretrained import families, weights
from paddle_pp_passes.models.pretrained.family import ModelFamily
from paddle_pp_passes.models.pretrained.files import CONFIG, TEXT_FILES, ModelFiles, read_json

if TYPE_CHECKING:
    import paddle

_MOST_LAYERS = 10_000  # Far beyond any real model. More would take hours to build.


class Pretrained:
    """A model on the Hugging Face hub, or in a folder. Each file is fetched when first needed."""

    def __init__(self, name_or_folder: str) -> None:
        self._files = ModelFiles(name_or_folder)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The content of config.json."""
        return read_json(self._files.require(CONFIG))

    @functools.cached_property
    def family(self) -> ModelFamily:
        return families.parse(self.config, self._files.name)

    @property
    def vocab_size(self) -> int:
        return self.family.vocab_size

    def fetch(self, *, weights: bool = True) -> None:
        """Download all that a job may need, unless its config.json is refused."""
        self.family.settings()
        if weights:
            self._files.weights()
        for name in TEXT_FILES:
            self._files.find(name)

    def notes(self, *, has_weights: bool) -> list[str]:
        """What training leaves out of the model."""
        family, notes = self.family, self.family.notes()
        names = weights.stored_by_name(family, self._files) if has_weights else ()
        notes += [family.without_prediction] if any(map(family.predicts_further, names)) else []
        return [f"{self._files.name}: {note}" for note in dict.fromkeys(notes)]

    def locate(
        self, make_model: Callable[[], paddle.nn.Layer]
    ) -> tuple[paddle.nn.Layer, dict[str, weights.PretrainedWeight]]:
        return weights.locate(make_model, self.family, self._files)

    def load_lazily(
        self, make_model: Callable[[], paddle.nn.Layer], *, as_base: bool = False
    ) -> paddle.nn.Layer:
        """The lazy model that `make_model` gives. A rank initialises, and so reads, only its part.

        A base is never trained, so checkpoints hold only the digests of its weights.
        """
        model, stored = self.locate(make_model)
        for key, parameter in model.named_parameters():
            parameter.set_init_func(stored[key].load)
            if isinstance(weight := stored[key], weights.PretrainedExperts):
                parameter.read_rows = weight.read_rows
            if as_base:
                parameter.source_digest = stored[key].digest
        return model

    def draw_lazily(self, make_model: Callable[[], paddle.nn.Layer]) -> paddle.nn.Layer:
        """The same with random weights, drawn as `transformers` draws them. Needs no more files."""
        if (layers := self.family.settings()["num_layers"]) > _MOST_LAYERS:
            raise CheckpointError(
                f"the config.json of {self._files.name} has {layers} layers; "
                f"the most is {_MOST_LAYERS}"
            )
        model = make_model()
        self.family.initialize(model)
        return model
