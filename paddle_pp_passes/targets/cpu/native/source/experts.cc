// Products of rows that are sorted by expert, each with its expert's matrix.
#include "ops.h"

// With AVX-512, MKL's kernels are twice as wide as ours.
#if defined(__AVX2__) && defined(__FMA__) && !defined(__AVX512F__)
#define PP_FEW_ROWS
#include "few_rows.h"
#endif

namespace pp {

// Calls visit(expert, first row, rows) for the experts that have rows.
template <class Visit>
void EachExpert(const Tensor& counts, const Tensor& rows, Visit visit) {
  const int64_t* sizes = counts.data<int64_t>();
  int64_t first = 0;
  for (int64_t expert = 0; expert < counts.numel(); first += sizes[expert++]) {
    PD_CHECK(sizes[expert] >= 0 && first + sizes[expert] <= rows.shape()[0],
             "the experts' counts are more than the rows");
    if (sizes[expert]) visit(expert, first, sizes[expert]);
  }
  PD_CHECK(first == rows.shape()[0], "the experts' counts are fewer than the rows");
}

template <bool kTransposed>
Shapes GroupedShape(const Shape& rows, const Shape& matrices, const Shape&) {
  return {{rows[0], matrices[kTransposed ? 1 : 2]}};
}

template <bool kTransposed>
Tensors GroupedProduct(const Tensor& rows, const Tensor& matrices, const Tensor& counts) {
  Tensor result = Empty(GroupedShape<kTransposed>(rows.shape(), matrices.shape(), {})[0]);
  const int64_t k = Width(rows), n = Width(result);
  EachExpert(counts, rows, [&](int64_t expert, int64_t first, int64_t m) {
    const float *own = In(rows) + first * k, *matrix = In(matrices) + expert * k * n;
    float* out = Out(result) + first * n;
#ifdef PP_FEW_ROWS
    if (few_rows::Serves(m, kTransposed ? n : k, kTransposed ? k : n)) {
      if (kTransposed) return few_rows::MultiplyTransposed(m, n, k, own, matrix, out, matrix + k * n);
      return few_rows::Multiply<false>(m, n, k, own, k, 1, matrix, out, matrix + k * n);
    }
#endif
    Multiply(m, n, k, 1, {own, k}, {matrix, kTransposed ? k : n, kTransposed}, 0, out, n);
  });
  return {result};
}

// Each expert's total += left.T @ right, over its rows.
void AddGroupedOuter(const Tensor& left, const Tensor& right, const Tensor& counts, Tensor& total) {
  const int64_t m = Width(left), n = Width(right);
  EachExpert(counts, left, [&](int64_t expert, int64_t first, int64_t k) {
    const float *a = In(left) + first * m, *b = In(right) + first * n;
    float* out = Out(total) + expert * m * n;
#ifdef PP_FEW_ROWS
    if (few_rows::Serves(k, m, n)) {
      return few_rows::Multiply<true>(m, n, k, a, 1, m, b, out, out + m * n);
    }
#endif
    Multiply(m, n, k, 1, Matrix{a, m}.transposed(), {b, n}, 1, out, n);
  });
}

Shapes OuterShape(const Shape& left, const Shape& right, const Shape& counts) {
  return {{counts[0], left[1], right[1]}};
}

Tensors GroupedOuter(const Tensor& left, const Tensor& right, const Tensor& counts) {
  Tensor result = Zeros(OuterShape(left.shape(), right.shape(), counts.shape())[0]);
  AddGroupedOuter(left, right, counts, result);
  return {result};
}

}  // namespace pp

#define PP_GROUPED_OP(name, kernel, shape)   \
  PD_BUILD_OP(name)                          \
      .Inputs({"first", "second", "counts"}) \
      .Outputs({"out"})                      \
      .SetKernelFn(PD_KERNEL(kernel))        \
      .SetInferShapeFn(PD_INFER_SHAPE(shape)) \
      .SetInferDtypeFn(PD_INFER_DTYPE(pp::FirstDtype<pp::Dtype, pp::Dtype>))

PP_GROUPED_OP(pp_experts_product, pp::GroupedProduct<false>, pp::GroupedShape<false>);
PP_GROUPED_OP(pp_experts_product_transposed, pp::GroupedProduct<true>, pp::GroupedShape<true>);
PP_GROUPED_OP(pp_experts_outer, pp::GroupedOuter, pp::OuterShape);

PD_BUILD_OP(pp_experts_add_outer)
    .Inputs({"left", "right", "counts", "total"})
    .Outputs({"total_out"})
    .SetInplaceMap({{"total", "total_out"}})
    .SetKernelFn(PD_KERNEL(pp::AddGroupedOuter));
