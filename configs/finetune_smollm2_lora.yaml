# The job of finetune_smollm2.yaml, with the model frozen and low-rank adapters trained.
# Afterwards: paddle-pp export output my-adapter --format peft, or --format hf for a merged model
_base_: finetune_smollm2.yaml

Model:
  lora:
    rank: 8
    alpha: 16
    target_modules: [q_proj, v_proj]  # by default, every linear layer of the blocks

Optimizer:
  lr: 1.0e-3
