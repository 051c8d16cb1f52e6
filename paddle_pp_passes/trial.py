"""The small pipeline that is tried on a Paddle that was not checked."""

from __future__ import annotations

import contextlib

import numpy as np
import paddle
from paddle import nn

from paddle_pp_passes.pipeline import Pipeline


def _try_a_pipeline() -> None:
    """Two stages with a tied weight, a split backward, recomputation and a clipped update."""

    class Model(nn.Layer):
        def __init__(self) -> None:
            super().__init__()
            self.table = nn.Embedding(16, 8)
            blocks = (nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu") for _ in range(2))
            self.blocks = nn.Sequential(*blocks)

        def forward(self, tokens: paddle.Tensor) -> paddle.Tensor:
            logits = self.blocks(self.table(tokens)) @ self.table.weight.T
            return nn.functional.cross_entropy(logits, tokens.flip(1))

    def build() -> tuple[Model, paddle.optimizer.Optimizer]:
        paddle.seed(0)
        model, clip = Model(), nn.ClipGradByGlobalNorm(0.1)
        return model, paddle.optimizer.AdamW(0.1, parameters=model.parameters(), grad_clip=clip)

    tokens = paddle.to_tensor(np.random.default_rng(0).integers(0, 16, (4, 6)))
    spec = [paddle.static.InputSpec([None, 6], "int64")]
    pipe = Pipeline(
        *build(),
        spec,
        pp_degree=2,
        accumulate_steps=2,
        schedule_mode="ZBH1",
        recompute=True,
        hardware="cpu",
    )
    with contextlib.redirect_stdout(None):
        pipe.check(tokens)
    model, optimizer = build()
    for step in (1, 2, 3):
        loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if not np.isclose(found := pipe.step(tokens), float(loss), rtol=1e-3):
            raise ValueError(f"the loss of step {step} is {found}, and not {float(loss)}")


if __name__ == "__main__":
    try:
        _try_a_pipeline()
    except Exception as error:
        print(f"{type(error).__name__}: {error}")
        raise
