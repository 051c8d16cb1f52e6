// GELU in its tanh form, SwiGLU and rotary embedding.
#include "ops.h"

namespace pp {

// (1 + tanh(u)) / 2 is sigmoid(2u), and 2u is x * (kLinear + kCubic * x * x).
constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;

Tensors Gelu(const Tensor& input) {
  Tensor result = Empty(input.shape());
  const float* x = In(input);
  float* out = Out(result);
  Each(input.numel(),
       [&](int64_t i) { out[i] = x[i] * Sigmoid(x[i] * (kLinear + kCubic * x[i] * x[i])); });
  return {result};
}

Tensors GeluGrad(const Tensor& input, const Tensor& out_grad) {
  Tensor result = Empty(input.shape());
  const float *x = In(input), *dy = In(out_grad);
  float* dx = Out(result);
  Each(input.numel(), [&](int64_t i) {
    const float square = x[i] * x[i], gate = Sigmoid(x[i] * (kLinear + kCubic * square));
    dx[i] = dy[i] * gate * (1 + x[i] * (1 - gate) * (kLinear + 3 * kCubic * square));
  });
  return {result};
}

inline void Gate(int64_t count, const float* gate, const float* up, float* out) {
  Each(count, [&](int64_t i) { out[i] = gate[i] * Sigmoid(gate[i]) * up[i]; });
}

inline void GateGrad(int64_t count, const float* gate, const float* up, const float* dy,
                     float* gate_grad, float* up_grad) {
  Each(count, [&](int64_t i) {
    const float open = Sigmoid(gate[i]);
    gate_grad[i] = dy[i] * up[i] * open * (1 + gate[i] * (1 - open));
    up_grad[i] = dy[i] * gate[i] * open;
  });
}

Tensors SwiGlu(const Tensor& gates, const Tensor& ups) {
  Tensor result = Empty(gates.shape());
  PD_CHECK(gates.shape() == ups.shape(), "SwiGLU's operands differ in shape");
  Gate(gates.numel(), In(gates), In(ups), Out(result));
  return {result};
}

Tensors SwiGluGrad(const Tensor& gates, const Tensor& ups, const Tensor& out_grad) {
  Tensors results{Empty(gates.shape()), Empty(gates.shape())};
  GateGrad(gates.numel(), In(gates), In(ups), In(out_grad), Out(results[0]), Out(results[1]));
  return results;
}

Shapes HalfShape(const Shape& x) {
  Shape half = x;
  half.back() /= 2;
  return {half};
}

// The gate is the first half of each row.
Tensors SwiGluOfHalves(const Tensor& input) {
  Tensor result = Empty(HalfShape(input.shape())[0]);
  const int64_t rows = Rows(input), half = Width(result);
  const float* x = In(input);
  float* out = Out(result);
  for (int64_t row = 0; row < rows; ++row, x += 2 * half) Gate(half, x, x + half, out + row * half);
  return {result};
}

Tensors SwiGluOfHalvesGrad(const Tensor& input, const Tensor& out_grad) {
  Tensor result = Empty(input.shape());
  const int64_t rows = Rows(input), half = Width(out_grad);
  const float *x = In(input), *dy = In(out_grad);
  float* dx = Out(result);
  for (int64_t row = 0; row < rows; ++row, x += 2 * half, dx += 2 * half) {
    GateGrad(half, x, x + half, dy + row * half, dx, dx + half);
  }
  return {result};
}

// `input` is [batch, sequence, heads, head size], and the tables have a row for each position,
// or for each sample's. Feature i turns with feature i + head size / 2.
template <bool kBackward>
Tensors Rotate(const Tensor& input, const Tensor& cosines, const Tensor& sines) {
  Tensor result = Empty(input.shape());
  const int64_t length = input.shape()[1], heads = input.shape()[2], size = Width(input);
  const int64_t angles = cosines.numel(), positions = size ? angles / size : 0;
  PD_CHECK(sines.numel() == angles &&
               (angles == length * size || angles == input.shape()[0] * length * size),
           "rotary embedding needs an angle for each position and feature");
  const int64_t rows = Rows(input), half = size / 2;
  const float *x = In(input), *all_cosines = In(cosines), *all_sines = In(sines);
  float* out = Out(result);
  for (int64_t row = 0; row < rows; ++row, x += size, out += size) {
    const int64_t at = row / heads % positions * size;
    const float *cos = all_cosines + at, *sin = all_sines + at;
    Each(half, [&](int64_t i) {
      const int64_t j = i + half;
      out[i] = x[i] * cos[i] + x[j] * (kBackward ? sin[j] : -sin[i]);
      out[j] = x[j] * cos[j] + x[i] * (kBackward ? -sin[i] : sin[j]);
    });
  }
  return {result};
}

}  // namespace pp

PD_BUILD_OP(pp_gelu).Inputs({"x"}).Outputs({"out"}).SetKernelFn(PD_KERNEL(pp::Gelu));

PD_BUILD_GRAD_OP(pp_gelu)
    .Inputs({"x", pp::Grad("out")})
    .Outputs({pp::Grad("x")})
    .SetKernelFn(PD_KERNEL(pp::GeluGrad));

PD_BUILD_OP(pp_swiglu)
    .Inputs({"gate", "up"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(pp::SwiGlu))
    .SetInferShapeFn(PD_INFER_SHAPE(pp::FirstShape<pp::Shape>))
    .SetInferDtypeFn(PD_INFER_DTYPE(pp::FirstDtype<pp::Dtype>));

PD_BUILD_GRAD_OP(pp_swiglu)
    .Inputs({"gate", "up", pp::Grad("out")})
    .Outputs({pp::Grad("gate"), pp::Grad("up")})
    .SetKernelFn(PD_KERNEL(pp::SwiGluGrad));

PD_BUILD_OP(pp_swiglu_of_halves)
    .Inputs({"x"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(pp::SwiGluOfHalves))
    .SetInferShapeFn(PD_INFER_SHAPE(pp::HalfShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(pp::FirstDtype<>));

PD_BUILD_GRAD_OP(pp_swiglu_of_halves)
    .Inputs({"x", pp::Grad("out")})
    .Outputs({pp::Grad("x")})
    .SetKernelFn(PD_KERNEL(pp::SwiGluOfHalvesGrad));

PD_BUILD_OP(pp_rotate)
    .Inputs({"x", "cos", "sin"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(pp::Rotate<false>))
    .SetInferShapeFn(PD_INFER_SHAPE(pp::FirstShape<pp::Shape, pp::Shape>))
    .SetInferDtypeFn(PD_INFER_DTYPE(pp::FirstDtype<pp::Dtype, pp::Dtype>));

PD_BUILD_GRAD_OP(pp_rotate)
    .Inputs({pp::Grad("out"), "cos", "sin"})
    .Outputs({pp::Grad("x")})
    .SetKernelFn(PD_KERNEL(pp::Rotate<true>))
    .SetInferShapeFn(PD_INFER_SHAPE(pp::FirstShape<pp::Shape, pp::Shape>))
    .SetInferDtypeFn(PD_INFER_DTYPE(pp::FirstDtype<pp::Dtype, pp::Dtype>));
