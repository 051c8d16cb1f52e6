"""What reading and writing need to know about a family of Hugging Face models."""

from __future__ import annotations

import abc
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import pydantic

if TYPE_CHECKING:
    import paddle

Dimension = Annotated[int, pydantic.Field(gt=0, strict=True)]
Positive = Annotated[float, pydantic.Field(gt=0, strict=True, allow_inf_nan=False)]
Probability = Annotated[float, pydantic.Field(ge=0, lt=1, strict=True)]


@dataclass(frozen=True)
class StoredAs:
    """Where a weight of ours lies among Hugging Face's tensors."""

    name: str
    transposed: bool = False
    part: int = 0
    parts: int = 1
    """The tensor holds this many weights side by side, along its last axis."""
    tied_name: str | None = None
    """The name of a tensor that is tied to this one. A file may hold either, or both."""
    is_row: bool = False
    """The tensor has a first axis of size 1."""
    matrices: tuple[str, ...] = ()
    """Ours is stacked over the experts, and has each one's transposed `matrices` side by side."""

    def of_expert(self, expert: int) -> list[str]:
        return [f"{self.name}.{expert}.{matrix}.weight" for matrix in self.matrices]

    def shape(self, ours: tuple[int, ...]) -> tuple[int, ...]:
        if self.matrices:
            return ours[2] // len(self.matrices), ours[1]
        if self.is_row:
            return 1, *ours
        return ours[::-1] if self.transposed else (*ours[:-1], ours[-1] * self.parts)


def stock_code(class_prefix: str) -> pydantic.BeforeValidator:
    """Drops an `auto_map` that names only the classes that `transformers` has since taken in."""

    def dropped(value: Any) -> Any:
        stock = rf"\w+\.{class_prefix}(Config|Model|ForCausalLM)"
        names = value.values() if isinstance(value, dict) else [value]
        return None if all(re.fullmatch(stock, str(name)) for name in names) else value

    return pydantic.BeforeValidator(dropped)


class ModelFamily(pydantic.BaseModel, abc.ABC):
    """A config.json. Each field has the default that `transformers` gives it.

    A field whose type is a `Literal` or `None` is a setting of which only that value is
    implemented. Keys that are no field do not change what the model computes.
    """

    title: ClassVar[str]
    built_in: ClassVar[str]
    """The registry's name of the model that computes the same."""
    prefix: ClassVar[str]
    """Of the tensors' names. A model that was saved without its head lacks it."""
    derived: ClassVar[tuple[str, ...]]
    """The ends of the names of buffers that older files hold, and that follow from the config."""
    without_prediction: ClassVar[str] = (
        "its layers for multi-token prediction are left out, as in transformers, and an export "
        "does not have them"
    )

    vocab_size: Dimension
    initializer_range: Positive = 0.02
    quantization_config: None = None

    @property
    @abc.abstractmethod
    def positions(self) -> int:
        """The length of the longest sequence that the model is meant for."""

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """The arguments of the built-in model's config."""

    @abc.abstractmethod
    def stored_as(self, key: str) -> StoredAs:
        """For a key of the built-in model's state."""

    def predicts_further(self, name: str) -> bool:
        """Whether a tensor, named without the prefix, is for multi-token prediction."""
        return False

    def notes(self) -> list[str]:
        """What the config asks for that training leaves out, as `transformers` does."""
        return []

    def layer_name(self, name: str) -> str:
        """Hugging Face's name for a sublayer of the built-in model."""
        return self.stored_as(f"{name}.weight").name.removesuffix(".weight")

    def initialize(self, model: paddle.nn.Layer) -> None:
        """Where `transformers` starts a new model otherwise than the lazy `model` would."""
