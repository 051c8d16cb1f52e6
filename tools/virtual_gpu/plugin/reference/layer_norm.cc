// Paddle's CPU kernel leaves the scale out of the input's gradient unless it also makes the scale's.
// CUDA's does not, so the device runs this in its place.

#include "paddle/phi/core/kernel_registry.h"
#include "paddle/phi/kernels/layer_norm_grad_kernel.h"

namespace virtual_gpu::reference {

using phi::DenseTensor;

template <class T, class Context>
void LayerNormGrad(const Context& context, const DenseTensor& x,
                   const paddle::optional<DenseTensor>& scale,
                   const paddle::optional<DenseTensor>& bias, const DenseTensor& mean,
                   const DenseTensor& variance, const DenseTensor& y_grad, float epsilon, int axis,
                   DenseTensor* x_grad, DenseTensor* scale_grad, DenseTensor* bias_grad) {
  DenseTensor unwanted;
  if (scale && !scale_grad) scale_grad = &unwanted.Resize(scale->dims());
  phi::LayerNormGradKernel<T, Context>(context, x, scale, bias, mean, variance, y_grad, epsilon, axis,
                                       x_grad, scale_grad, bias_grad);
}

}  // namespace virtual_gpu::reference

PD_REGISTER_KERNEL(layer_norm_grad_as_on_cuda, CPU, ALL_LAYOUT, virtual_gpu::reference::LayerNormGrad,
                   float, double) {}
