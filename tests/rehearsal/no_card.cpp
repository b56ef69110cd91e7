// Lets a CPU build of PyTorch index and differentiate fake tensors that say they are on cuda:0.
// Such a build has no device guard and no hooks for CUDA, and these stand in for them.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

constexpr auto kKind = c10::DeviceType::CUDA;

class OneIdleStream final : public c10::impl::NoOpDeviceGuardImpl<kKind> {
 public:
  // The inherited stream is on device -1, which autograd refuses.
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, c10::Device(kKind, 0));
  }

  // Autograd orders streams by events. With no work on the stream there is nothing to order.
  void block(void*, const c10::Stream&) const override {}
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
};

const OneIdleStream guard;
const c10::impl::DeviceGuardImplRegistrar registered(kKind, &guard);

}  // namespace

namespace at {

// PyTorch looks this class up by its name.
class CUDAHooks final : public CUDAHooksInterface {
 public:
  explicit CUDAHooks(CUDAHooksArgs) {}
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
  bool isBuilt() const override { return true; }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
