"""A job's tokenizer and chat templates, and the templates that PaddleFormers' jobs name."""

from __future__ import annotations

from pathlib import Path

from paddle_pp_passes.errors import DataError
from paddle_pp_passes.models.pretrained.tokenizer import Tokenizer
from paddle_pp_passes.training.data.texts import read_pieces
from paddle_pp_passes.training.schema import TrainingConfig

BYTES = "bytes"

_CHATML = ("<|im_start|>", "\\n", "<|im_end|>\\n")
_THOUGHT = (
    "{% if m.role == 'assistant' and '</think>' not in m.content %}"
    "{{ '<think>\\n' + (m.reasoning_content or '') + '\\n</think>\\n\\n' }}{% endif %}"
)
_QWENS_SYSTEM = (
    "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\\nYou are Qwen, created by "
    "Alibaba Cloud. You are a helpful assistant.<|im_end|>\\n' }}{% endif %}"
)


def _source(marks: tuple[str, str, str], start: str = "", thought: str = "") -> str:
    before, after, end = marks
    header = f"{{{{ '{before}' + ROLE + '{after}' }}}}"
    return (
        f"{start}{{% for m in messages %}}{header.replace('ROLE', 'm.role')}{thought}"
        f"{{{{ m.content + '{end}' }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{header.replace('ROLE', repr('assistant'))}{{% endif %}}"
    )


_NAMED = {
    "qwen": _source(_CHATML, start=_QWENS_SYSTEM),
    "qwen3": _source(_CHATML, thought=_THOUGHT),
    "qwen3_nothink": _source(_CHATML),
    "llama3": _source(
        ("<|start_header_id|>", "<|end_header_id|>\\n\\n", "<|eot_id|>"), start="{{ bos_token }}"
    ),
}
NAMES = tuple(_NAMED)


def configured_tokenizer(config: TrainingConfig) -> Tokenizer | None:
    """None for UTF-8 bytes."""
    name = config.Model.tokenizer or config.Model.pretrained
    if not name or config.Model.tokenizer == BYTES:
        return None
    datasets = config.Data.Train.dataset, config.Data.Eval.dataset
    runs_users_code = any(each.factory for each in (config.Model, *datasets))
    return Tokenizer(name, with_torch=runs_users_code)


def given_template(name_or_file: str) -> str:
    file = Path(name_or_file).expanduser()
    if not file.exists():
        if name_or_file in _NAMED:
            return _NAMED[name_or_file]
        raise DataError(f"chat_template {file} is neither a file nor one of {', '.join(NAMES)}")
    return "".join(read_pieces(file, "utf-8"))


def chat_templates(given: str | None, tokenizer: Tokenizer | None) -> dict[str, str]:
    """By name. `given` is a Jinja source. A named one leaves tools to the tokenizer's own."""
    own = tokenizer.chat_templates if tokenizer else {}
    if given is None:
        return {name: own[name] for name in ("default", "tool_use") if name in own}
    if own and given in _NAMED.values() and (other := own.get("tool_use", own.get("default"))):
        return {"default": given} | ({"tool_use": other} if "tools" in other else {})
    return {"default": given}
