# What the mixtures of experts in this folder share. They train from random weights. To fine-tune
# one, set Model.pretrained, which then gives the sizes.
_base_: llama_base.yaml

Global:
  hardware: h100
  micro_batch_size: 1

Model:
  num_key_value_heads: 4
  head_dim: 128

Data:
  Train:
    dataset:
      max_seq_len: 4096

Distributed:
  expert_imbalance: 1.25
