# Copy this file to describe your own. "Measured" is on one H100 at 700 W, with PyTorch's kernels and
# not Paddle's, and names a table of benchmarks/h100_rates.json. The links are published figures.
name: NVIDIA H100 80GB SXM
device: gpu
compute_capability: 9.0
# Measured (footprint): what CUDA can give out, 79.18 GiB.
memory_bytes: 85017493504

# NVIDIA's dense peaks, as listed at https://glennklockwood.com/garden/processors/h100
flops_per_second:
  float64: 66.9e+12
  float32: 66.9e+12  # 494.7e+12 as TF32, which FLAGS_cublas_allow_tf32=1 allows
  float16: 989.4e+12
  bfloat16: 989.4e+12
bytes_per_second: 3350.0e+9

# NVLink, one way. A ring reaches 370 GB/s (https://github.com/NVIDIA/nccl-tests/issues/212). The
# latencies of a hop are those of NCCL's own model (src/graph/tuning.cc in NVIDIA/nccl).
link: {bytes_per_second: 450.0e+9, latency: 3.4e-6, collective_efficiency: 0.82}

# 8 GPUs with 400 Gb/s of InfiniBand each: Azure's ND H100 v5,
# https://glennklockwood.com/garden/nodes/azure-nd-h100-v5
devices_per_node: 8
network: {bytes_per_second: 50.0e+9, latency: 9.6e-6}

# Measured (layer), in four Llama layers that run without a pause, in bfloat16: products reach
# 719 TFLOP/s, and FlashAttention-2, which plans call, 231 over its forward and backward.
# The same share stands for passes over memory, which reach 91% if element-wise, and 34 to 71% in
# a norm (kernels).
efficiency: 0.726
attention_efficiency: 0.322

# Measured (kernels): atomic adds of rows reach 1.39e11 elements a second in float32, and 1.16e11
# in bfloat16. This is the first, over the efficiency.
elements_per_second: {index_add: 1.91e+11, index_select_grad: 1.91e+11, gather_grad: 1.91e+11}

# Measured (launches): an empty kernel in a stream, and the host's time for it and for a product.
op_seconds: 2.1e-6
launch_seconds: 5.85e-6
product_launch_seconds: 12.45e-6
# Assumed.
job_seconds: 5.0e-5
