"""Job files in the flat keys of PaddleFormers and PaddleFleet. Needs no Paddle."""
