// Shorthand for Paddle's custom-op interface.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "arithmetic.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"

namespace pp {

using paddle::Grad;
using paddle::Tensor;
using Tensors = std::vector<Tensor>;
using Shape = std::vector<int64_t>;
using Shapes = std::vector<Shape>;
using Dtype = paddle::DataType;
using Dtypes = std::vector<Dtype>;

inline Tensor Empty(const Shape& shape) {
  return paddle::experimental::empty(shape, Dtype::FLOAT32, phi::CPUPlace());
}

// A tensor without elements may have no memory either.
inline const float* In(const Tensor& x) { return x.numel() ? x.data<float>() : nullptr; }
inline float* Out(Tensor& x) { return x.numel() ? x.data<float>() : nullptr; }

inline Tensor Zeros(const Shape& shape) {
  Tensor zeros = Empty(shape);
  std::fill_n(Out(zeros), zeros.numel(), 0.0f);
  return zeros;
}

inline int64_t Width(const Tensor& x) { return x.shape().back(); }
inline int64_t Rows(const Tensor& x) { return x.numel() ? x.numel() / Width(x) : 0; }

// For an op whose one result is like its first operand.
template <class... Others>
Shapes FirstShape(const Shape& first, const Others&...) {
  return {first};
}
template <class... Others>
Dtypes FirstDtype(Dtype first, Others...) {
  return {first};
}

}  // namespace pp
