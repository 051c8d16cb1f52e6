// A device plugin for Paddle's CPU wheel that behaves like a CUDA device, and checks how it is
// used. This file has what the library exports: Paddle's entry point, and the calls of driver.py.

#include "executor_patches.h"
#include "kernels/registration.h"

namespace virtual_gpu {

// Valid until the thread's next call.
const char* ForPython(std::string text) {
  static thread_local std::string kept;
  kept = std::move(text);
  return kept.c_str();
}

extern "C" {

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>(kDeviceType);
  params->sub_device_type = const_cast<char*>("1");
  FillDeviceFunctions(*params->interface);
  FillMemoryFunctions(*params->interface);
  FillStreamFunctions(*params->interface);
  FillCommunicationFunctions(*params->interface);
  RegisterKernels();
  PatchExecutor();
}

bool LoadsLazily() { return kLoadsLazily; }

void SetJob(const char* job) { report.SetJob(job); }

const char* TakeFaults() { return ForPython(report.TakeFaults()); }

const char* TakeHostWaits() { return ForPython(report.TakeHostWaits()); }

int TakeHeldSMs() { return open_receives.TakeHeldSMs(); }

void RunAhead() { host_runs_ahead = true; }

void StartTrace(double seconds_per_byte) { trace.Start(seconds_per_byte); }

const char* StopTrace() { return ForPython(trace.Stop()); }

Timestamp* NewTimestamp() { return new Timestamp; }

void DeleteTimestamp(Timestamp* timestamp) { delete timestamp; }

void RecordTimestamp(Timestamp* timestamp, int device) {
  auto* compute = phi::DeviceContextPool::Instance().Get(phi::CustomPlace(kDeviceType, device));
  timestamp->Record(AsStream(static_cast<phi::CustomContext*>(compute)->stream()));
}

double TimestampSeconds(const Timestamp* timestamp) { return timestamp->Seconds(); }

}  // extern "C"

}  // namespace virtual_gpu
