# ERNIE-4.5-21B-A3B on 8 GPUs, over which its 64 experts are spread.
_base_: experts_base.yaml

Global:
  global_batch_size: 128

Model:
  vocab_size: 103424
  hidden_size: 2560
  ffn_hidden_size: 12288
  num_layers: 28
  num_attention_heads: 20
  rope_interleaved: true
  tie_word_embeddings: true
  max_position_embeddings: 131072
  num_experts: 64
  num_experts_per_tok: 6
  expert_hidden_size: 1536
  num_shared_experts: 2
  dense_layers: [0]
  router_bias: true
  use_recompute: true
  no_recompute_layers: [22, 23, 24, 25, 26, 27]

Distributed:
  dp_degree: 8
  ep_degree: 8
  sharding: {sharding_degree: 8, sharding_stage: 1}
