# Qwen3-30B-A3B on 16 GPUs: 2 stages, each with its 128 experts spread over 8 replicas.
_base_: experts_base.yaml

Global:
  global_batch_size: 1024

Model:
  vocab_size: 151936
  hidden_size: 2048
  num_layers: 48
  num_attention_heads: 32
  qk_norm: true
  rms_norm_eps: 1.0e-6
  rope_theta: 1000000
  max_position_embeddings: 32768
  num_experts: 128
  num_experts_per_tok: 8
  expert_hidden_size: 768
  # The first stage holds two micro-batches at once.
  use_recompute: [layers.0, layers.1, layers.2, layers.3, layers.4, layers.5, layers.6, layers.7]

Distributed:
  dp_degree: 8
  ep_degree: 8
  pp_degree: 2
  sharding: {sharding_degree: 8, sharding_stage: 1}
