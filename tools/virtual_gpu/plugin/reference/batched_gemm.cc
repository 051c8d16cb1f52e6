// batched_gemm: a product for each run of rows. Like CUDA's, it does not check the sizes.

#include "paddle/phi/kernels/matmul_kernel.h"
#include "reference/floats.h"

namespace virtual_gpu::reference {

template <class T, class Context>
void BatchedGemm(const Context& context, const DenseTensor& lhs, const DenseTensor& rhs,
                 const std::vector<int64_t>& sizes, bool flips_lhs, bool flips_rhs,
                 DenseTensor* out) {
  Require(lhs.numel() > 0 && lhs.dtype() == rhs.dtype(), "batched_gemm", "rows, and one dtype");
  Require(!flips_lhs || !flips_rhs, "batched_gemm", "a factor that is not transposed");
  // Nothing is promised about the matrix of a run without rows.
  Floats lefts = Read(lhs), rights = Read(rhs), results(out->numel(), NAN);
  size_t left_at = 0, right_at = 0, result_at = 0;
  auto take = [&](const Floats& values, size_t& at, int64_t rows, int64_t columns) {
    DenseTensor matrix;
    float* elements = context.template Alloc<float>(&matrix.Resize({rows, columns}));
    for (int64_t i = 0; i < rows * columns; i++) elements[i] = ReadUnchecked(values, at++);
    return matrix;
  };
  for (int64_t size : sizes) {
    DenseTensor left = take(lefts, left_at, size, lhs.dims()[1]), product;
    DenseTensor right = flips_lhs ? take(rights, right_at, size, rhs.dims()[1])
                                  : take(rights, right_at, rhs.dims()[1], rhs.dims()[2]);
    product.Resize({flips_lhs ? lhs.dims()[1] : size, right.dims()[!flips_rhs]});
    if (size) phi::MatmulKernel<float>(context, left, right, flips_lhs, flips_rhs, &product);
    for (int64_t i = 0; i < product.numel(); i++, result_at++) {
      if (size) results.at(result_at) = product.data<float>()[i];
    }
  }
  Write(context, results, lhs.dtype(), out);
}

}  // namespace virtual_gpu::reference

PD_REGISTER_KERNEL(batched_gemm, CPU, ALL_LAYOUT, virtual_gpu::reference::BatchedGemm,
                   phi::dtype::bfloat16) {}
