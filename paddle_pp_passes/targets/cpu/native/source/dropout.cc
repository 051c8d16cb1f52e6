// Dropout whose mask is a hash of the seed and the element's index. So the backward is the same
// kernel, and no mask is stored.
#include "ops.h"

namespace pp {

// MurmurHash3's finalizer: each bit of the result depends on all bits of `x`.
inline uint32_t Mix(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

Tensors Dropout(const Tensor& input, const Tensor& seed, float rate) {
  Tensor result = Empty(input.shape());
  const uint32_t key = Mix(seed.data<int32_t>()[0]), least = rate * 4294967296.0;
  const float *x = In(input), factor = 1 / (1 - rate);
  float* out = Out(result);
  Each(input.numel(), [&](int64_t i) {
    const float kept = x[i] * factor;
    out[i] = Mix(Mix(i) + key) >= least ? kept : 0.0f;
  });
  return {result};
}

}  // namespace pp

PD_BUILD_OP(pp_dropout)
    .Inputs({"x", "seed"})
    .Attrs({"rate: float"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(pp::Dropout))
    .SetInferShapeFn(PD_INFER_SHAPE(pp::FirstShape<pp::Shape>))
    .SetInferDtypeFn(PD_INFER_DTYPE(pp::FirstDtype<pp::Dtype>));

PD_BUILD_GRAD_OP(pp_dropout)
    .Inputs({pp::Grad("out"), "seed"})
    .Attrs({"rate: float"})
    .Outputs({pp::Grad("x")})
    .SetKernelFn(PD_KERNEL(pp::Dropout))
    .SetInferShapeFn(PD_INFER_SHAPE(pp::FirstShape<pp::Shape>))
    .SetInferDtypeFn(PD_INFER_DTYPE(pp::FirstDtype<pp::Dtype>));
