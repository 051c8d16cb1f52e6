// A linear layer's and an embedding's gradients, added straight to their accumulators, and AdamW.
#include "ops.h"

namespace pp {

// total += left.T @ right, with all but the last axis of each taken as rows.
void AddProduct(Tensor& total, const Tensor& left, const Tensor& right) {
  const int64_t m = Width(left), n = Width(right);
  Multiply(m, n, Rows(left), 1, Matrix{In(left), m}.transposed(), {In(right), n}, 1, Out(total), n);
}

void AddRows(Tensor& result, const Tensor& input) {
  const int64_t rows = Rows(input), width = Width(input);
  const float* x = In(input);
  float* total = Out(result);
  for (int64_t row = 0; row < rows; ++row, x += width) {
    Each(width, [&](int64_t i) { total[i] += x[i]; });
  }
}

// Both of a linear layer's gradients. An op costs as much as a small product.
void AddLinear(Tensor& total, const Tensor& input, const Tensor& out_grad, Tensor& bias_total) {
  AddRows(bias_total, out_grad);
  AddProduct(total, input, out_grad);
}

// Adds each token's gradient to its row of the table. The forward has checked the ids.
void AddLookups(Tensor& total, const Tensor& tokens, const Tensor& out_grad, int64_t padding) {
  const int64_t rows = Rows(out_grad), width = Width(total);
  const bool is_long = tokens.dtype() == Dtype::INT64;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t id = is_long ? tokens.data<int64_t>()[row] : tokens.data<int32_t>()[row];
    if (id == padding) continue;
    const float* gradient = In(out_grad) + row * width;
    float* sums = Out(total) + id * width;
    Each(width, [&](int64_t i) { sums[i] += gradient[i]; });
  }
}

Tensors SumRows(const Tensor& input) {
  Tensor result = Zeros({Width(input)});
  AddRows(result, input);
  return {result};
}

Shapes RowShape(const Shape& x) { return {{x.back()}}; }

// Also multiplies the gradient by `factors` first, and zeroes it afterwards, in the same pass over
// memory. The powers are those of the two betas.
void AdamW(Tensor& weights, Tensor& means, Tensor& squares, Tensor& powers1, Tensor& powers2,
           Tensor& gradients, const Tensor& factors, const Tensor& rates, float beta1, float beta2,
           float epsilon, float rate_ratio, float decay) {
  float *weight = Out(weights), *mean = Out(means), *square = Out(squares);
  float &power1 = *Out(powers1), &power2 = *Out(powers2);
  float* total = Out(gradients);
  const float factor = *In(factors);
  const float rate = *In(rates) * rate_ratio, root = std::sqrt(1 - power2);
  const float step = rate * root / (1 - power1), floor = epsilon * root, shrink = rate * decay;
  Each(weights.numel(), [&](int64_t i) {
    const float gradient = total[i] * factor;
    total[i] = 0;
    mean[i] = beta1 * mean[i] + (1 - beta1) * gradient;
    square[i] = beta2 * square[i] + (1 - beta2) * gradient * gradient;
    weight[i] = (weight[i] - shrink * weight[i]) - step * mean[i] / (std::sqrt(square[i]) + floor);
  });
  power1 *= beta1;
  power2 *= beta2;
}

}  // namespace pp

PD_BUILD_OP(pp_add_product)
    .Inputs({"total", "left", "right"})
    .Outputs({"total_out"})
    .SetInplaceMap({{"total", "total_out"}})
    .SetKernelFn(PD_KERNEL(pp::AddProduct));

PD_BUILD_OP(pp_add_linear)
    .Inputs({"total", "x", "out_grad", "bias_total"})
    .Outputs({"total_out", "bias_total_out"})
    .SetInplaceMap({{"total", "total_out"}, {"bias_total", "bias_total_out"}})
    .SetKernelFn(PD_KERNEL(pp::AddLinear));

PD_BUILD_OP(pp_add_rows)
    .Inputs({"total", "x"})
    .Outputs({"total_out"})
    .SetInplaceMap({{"total", "total_out"}})
    .SetKernelFn(PD_KERNEL(pp::AddRows));

PD_BUILD_OP(pp_add_lookups)
    .Inputs({"total", "ids", "out_grad"})
    .Attrs({"padding_idx: int64_t"})
    .Outputs({"total_out"})
    .SetInplaceMap({{"total", "total_out"}})
    .SetKernelFn(PD_KERNEL(pp::AddLookups));

PD_BUILD_OP(pp_sum_rows)
    .Inputs({"x"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(pp::SumRows))
    .SetInferShapeFn(PD_INFER_SHAPE(pp::RowShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(pp::FirstDtype<>));

PD_BUILD_OP(pp_adamw)
    .Inputs({"param", "moment1", "moment2", "beta1_pow", "beta2_pow", "grad", "factor", "rate"})
    .Attrs({"beta1: float", "beta2: float", "epsilon: float", "lr_ratio: float", "coeff: float"})
    .Outputs({"param_out", "moment1_out", "moment2_out", "beta1_pow_out", "beta2_pow_out",
              "grad_out"})
    .SetInplaceMap({{"param", "param_out"},
                    {"moment1", "moment1_out"},
                    {"moment2", "moment2_out"},
                    {"beta1_pow", "beta1_pow_out"},
                    {"beta2_pow", "beta2_pow_out"},
                    {"grad", "grad_out"}})
    .SetKernelFn(PD_KERNEL(pp::AdamW));
