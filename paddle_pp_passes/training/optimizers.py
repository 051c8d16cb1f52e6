"""The optimizer and the learning-rate schedule that a config describes."""

from __future__ import annotations

import math
from collections.abc import Callable

import paddle

from paddle_pp_passes.training.schema import LearningRateSection, TrainingConfig

_ADAMW_DEFAULT_DECAY = 0.01


class StepSchedule(paddle.optimizer.lr.LRScheduler):
    """A learning rate that depends only on the number of the step, counted from 1."""

    def __init__(self, rate_at: Callable[[int], float]) -> None:
        self._rate_at = rate_at
        super().__init__(learning_rate=rate_at(1))

    def get_lr(self) -> float:
        return self._rate_at(self.last_epoch + 1)


def build_schedule(config: TrainingConfig) -> StepSchedule:
    lr, max_steps = config.Optimizer.lr, config.Engine.max_steps
    if lr.name == "CosineAnnealingWithWarmupDecay":
        return StepSchedule(lambda step: _cosine(lr, lr.decay_steps or max_steps, step))
    if lr.name == "Constant":
        return StepSchedule(lambda step: lr.peak)
    return StepSchedule(lambda step: _with_warmup(lr, max_steps, step - 1))


def _with_warmup(lr: LearningRateSection, max_steps: int, steps_done: int) -> float:
    """The schedules that start at 0."""
    warmup_steps = int(lr.warmup * max_steps if lr.warmup < 1 else lr.warmup)
    if steps_done < warmup_steps:
        return lr.peak * steps_done / warmup_steps
    if lr.name == "ConstantWithWarmup":
        return lr.peak
    total_steps = lr.total_steps or max_steps
    if lr.name == "LinearDecayWithWarmup":
        return lr.peak * max(total_steps - steps_done, 0) / total_steps
    # The decay of `Trainer`'s schedules starts where the warm-up ends.
    decay_steps = total_steps - warmup_steps
    progress = (steps_done - warmup_steps) / max(1, decay_steps)
    if lr.name == "CosineWithWarmup":
        share = math.cos(math.pi * lr.num_cycles * progress) ** 2
    else:
        share = max(0.0, 1 - progress) ** lr.power if decay_steps > 0 else 0.0
    return lr.min_lr + (lr.peak - lr.min_lr) * share


def _cosine(lr: LearningRateSection, decay_steps: int, step: int) -> float:
    warmup_steps = lr.warmup_rate * decay_steps
    if step <= warmup_steps:
        return lr.peak * step / warmup_steps
    progress = min(1.0, (step - warmup_steps) / (decay_steps - warmup_steps))
    floor = min(lr.min_lr, lr.peak)
    return floor + (lr.peak - floor) * math.cos(progress * math.pi / 2) ** 2


def build_optimizer(
    config: TrainingConfig, model: paddle.nn.Layer, schedule: StepSchedule
) -> paddle.optimizer.Optimizer:
    """Weight decay spares every parameter with fewer than two axes: biases and norms."""
    section = config.Optimizer
    matrices = [parameter for parameter in model.parameters() if len(parameter.shape) > 1]
    common = {
        "learning_rate": schedule,
        "parameters": model.parameters(),
        "grad_clip": section.grad_clip
        and paddle.nn.ClipGradByGlobalNorm(section.grad_clip.clip_norm),
    }
    moments = section.model_dump(include={"beta1", "beta2", "epsilon"})
    if section.name in ("AdamW", "FusedAdamW"):
        decay = _ADAMW_DEFAULT_DECAY if section.weight_decay is None else section.weight_decay
        decayed = {parameter.name for parameter in matrices}
        return paddle.optimizer.AdamW(
            weight_decay=decay, apply_decay_param_fun=decayed.__contains__, **moments, **common
        )

    if section.weight_decay:
        for parameter in matrices:
            parameter.regularizer = paddle.regularizer.L2Decay(section.weight_decay)
    if section.name == "Adam":
        return paddle.optimizer.Adam(**moments, **common)
    if section.name == "Momentum":
        return paddle.optimizer.Momentum(momentum=section.momentum, **common)
    return paddle.optimizer.SGD(**common)
