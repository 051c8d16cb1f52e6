// The communication kernels, which choose their stream and communicator as the CUDA kernels do.
#pragma once

#include "kernels/tensors.h"
#include "paddle/phi/core/distributed/comm_context_manager.h"
#include "paddle/phi/core/distributed/xccl_comm_context.h"
#include "paddle_internals.h"

namespace virtual_gpu {

using phi::distributed::XCCLCommContext;

// A collective takes its communicator from its stream's context, whatever ring the op names.
struct Collective {
  explicit Collective(phi::KernelContext* context)
      : device(context->GetDeviceContext<phi::CustomContext>()),
        in(context->InputAt<DenseTensor>(0)),
        out(context->MutableOutputAt<DenseTensor>(0)),
        comm(static_cast<XCCLCommContext*>(device.GetCommContext())) {
    if (!comm) Fail(report.InCurrentJob("a collective").Describe() + " has no communicator");
    device.Alloc(out, in.dtype());
  }

  const phi::CustomContext& device;
  const DenseTensor& in;
  DenseTensor* out;
  XCCLCommContext* comm;
};

inline void AllReduceKernel(phi::KernelContext* context) {
  Collective call(context);
  auto how = phi::ccl::ToXCCLReduceOp(context->AttrAt<int>(0));
  call.comm->AllReduce(call.out, call.in, how, call.device.stream());
}

inline void AllGatherKernel(phi::KernelContext* context) {
  Collective call(context);
  call.comm->AllGather(call.out, call.in, call.device.stream());
}

inline void ReduceScatterKernel(phi::KernelContext* context) {
  Collective call(context);
  call.comm->ReduceScatter(call.out, call.in, phi::ccl::CCLReduceOp::SUM, call.device.stream());
}

inline void AllToAllKernel(phi::KernelContext* context) {
  Collective call(context);
  size_t ranks = call.comm->GetSize();
  if (call.in.dims()[0] % ranks) Fail("the rows of an all_to_all do not divide among its ranks");
  Elements bytes{Extent(call.in) / ranks, INT8};
  AsCommunicator(call.comm->GetXcclComm())
      ->AllToAll(AsStream(call.device.stream()), Start(call.in), call.out->data(), bytes);
}

struct PointToPoint {
  explicit PointToPoint(phi::KernelContext* kernel_context)
      : context(*static_cast<paddle::framework::ExecutionContext*>(kernel_context)),
        comm(static_cast<XCCLCommContext*>(phi::distributed::CommContextManager::GetInstance().Get(
            std::to_string(context.op->Attr<int>("ring_id"))))),
        stream(context.op->Attr<bool>("use_calc_stream") ? context.device->stream()
                                                         : comm->stream()),
        peer(context.op->Attr<int>("peer")) {}

  // With a free dimension the shape goes first, through blocking copies at both ends.
  void PassShape(DenseTensor& tensor, bool is_sender) const {
    if (!context.op->Attr<bool>("dynamic_shape")) return;
    std::string reason = is_sender ? "the shape of a send" : "the shape of a recv";
    static thread_local void* buffer = memory.Allocate(sizeof(phi::DDim));
    auto& dims = *reinterpret_cast<phi::DDim*>(memory.Contents(buffer));
    Communicator* communicator = AsCommunicator(comm->GetXcclComm());
    WaitForDevice(reason);
    if (is_sender) {
      dims = tensor.dims();
      communicator->Send(AsStream(stream), buffer, {sizeof dims, INT8}, peer);
    } else {
      communicator->Receive(AsStream(stream), buffer, {sizeof dims, INT8}, peer);
    }
    WaitForDevice(reason);
    tensor.Resize(dims);
  }

  const paddle::framework::ExecutionContext& context;
  XCCLCommContext* comm;
  void* stream;
  int peer;
};

inline void SendKernel(phi::KernelContext* context) {
  PointToPoint call(context);
  auto* variable = const_cast<paddle::framework::Variable*>(call.context.InputVar("X"));
  DenseTensor& tensor = *variable->GetMutable<DenseTensor>();
  call.PassShape(tensor, true);
  call.comm->Send(tensor, tensor.numel(), call.peer, call.stream);
}

inline void ReceiveKernel(phi::KernelContext* context) {
  PointToPoint call(context);
  DenseTensor& tensor = *call.context.OutputVar("Out")->GetMutable<DenseTensor>();
  call.PassShape(tensor, false);
  call.context.device->Alloc(&tensor, phi::TransToPhiDataType(call.context.op->Attr<int>("dtype")));
  call.comm->Recv(&tensor, tensor.numel(), call.peer, call.stream);
}

}  // namespace virtual_gpu
