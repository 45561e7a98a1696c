// A device of type "GPU" backed by host memory, for the CUDA builds of TensorFlow 1.15 and 2.x.
// Placement, kernel lookup, memory types, Grappler and cross-device copies are TensorFlow's own for a GPU.
// Arithmetic runs through the CPU kernel of the same node. There are no streams, and no CUDA kernel runs.
// The environment variable MOCK_GPUS is the number of physical devices.
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <sstream>

#include "tensorflow/core/common_runtime/device.h"
#include "tensorflow/core/common_runtime/device_factory.h"
#include "tensorflow/core/common_runtime/gpu/gpu_id.h"
#include "tensorflow/core/common_runtime/gpu/gpu_id_manager.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/public/session_options.h"
#include "tensorflow/core/public/version.h"

using namespace tensorflow;
#ifdef TF1
using Result = Status;
using StringView = StringPiece;
#else
using Result = absl::Status;
using StringView = absl::string_view;
#endif

static std::mutex event_mutex;
static std::set<std::string> events;

static void record_event(const std::string& event) {
  std::lock_guard<std::mutex> guard(event_mutex);
  events.insert(event);
}

// Returns the distinct events so far, one per line. The next call invalidates the result.
extern "C" const char* mock_gpu_get_events() {
  static std::string text;
  std::lock_guard<std::mutex> guard(event_mutex);
  text.clear();
  for (const std::string& event : events) text += event + "\n";
  return text.c_str();
}

static int get_gpu_count() {
  const char* count = getenv("MOCK_GPUS");
  return count ? atoi(count) : 1;
}

static void copy_tensor(const Tensor* source, Tensor* target, const StatusCallback& done) {
  StringView bytes = source->tensor_data();
  if (source->TotalBytes()) memcpy(const_cast<char*>(target->tensor_data().data()), bytes.data(), bytes.size());
  done(Result());
}

struct MockContext : DeviceContext {
  void CopyCPUTensorToDevice(const Tensor* source, Device*, Tensor* target, StatusCallback done, bool) const override {
    copy_tensor(source, target, done);
  }
  void CopyTensorInSameDevice(const Tensor* source, Device*, Tensor* target, StatusCallback done) const override {
    copy_tensor(source, target, done);
  }
  void CopyDeviceTensorToCPU(const Tensor* source, StringView, Device*, Tensor* target, StatusCallback done) override {
    copy_tensor(source, target, done);
  }
};

// Whether the op's GPU kernel launches no CUDA code, and so can run as it is.
static bool is_device_independent(const std::string& op) {
  static const std::set<std::string> names = {
      "Const", "HostConst", "NoOp", "Identity", "IdentityN", "Switch", "Merge", "Enter", "Exit", "NextIteration",
      "LoopCond", "RefSwitch", "VarHandleOp", "VariableV2", "PartitionedCall", "StatefulPartitionedCall", "If",
      "StatelessIf", "While", "StatelessWhile", "Case", "RemoteCall", "_Send", "_Recv", "_HostSend", "_HostRecv",
      "_Arg", "_Retval", "_DeviceArg", "_DeviceRetval", "_EagerConst", "_SwitchN", "Placeholder"};
  return names.count(op) || op.find("Iterator") != std::string::npos || op.find("Dataset") != std::string::npos;
}

class MockGpu : public Device {
 public:
  MockGpu(const SessionOptions& options, const std::string& name, int physical_id, Device* cpu)
      : Device(options.env, BuildDeviceAttributes(name, DEVICE_GPU, Bytes(4LL << 30), DeviceLocality())),
        physical_id_(physical_id),
        cpu_(cpu) {
    info_.default_context = new MockContext;
#ifdef TF1
    set_tensorflow_gpu_device_info(&info_);
#else
    set_tensorflow_accelerator_device_info(&info_);
#endif
  }
  const CpuWorkerThreads* tensorflow_cpu_worker_threads() const override {
    return cpu_->tensorflow_cpu_worker_threads();
  }
  bool has_eigen_cpu_device() const override { return true; }
  const Eigen::ThreadPoolDevice* eigen_cpu_device() override { return cpu_->eigen_cpu_device(); }
  Allocator* GetAllocator(AllocatorAttributes) override { return cpu_allocator(); }
  Result Sync() override { return Result(); }
#ifndef TF1
  Result TryGetDeviceContext(DeviceContext** context) override {
    *context = info_.default_context;
    (*context)->Ref();
    return Result();
  }
#endif
  Result MakeTensorFromProto(const TensorProto& proto, const AllocatorAttributes attributes, Tensor* tensor) override {
    return cpu_->MakeTensorFromProto(proto, attributes, tensor);
  }
  void Compute(OpKernel* kernel, OpKernelContext* context) override {
    OpKernel* cpu_kernel = get_cpu_kernel(kernel, context);
    if (cpu_kernel) cpu_kernel->Compute(context);
  }
  void ComputeAsync(AsyncOpKernel* kernel, OpKernelContext* context, AsyncOpKernel::DoneCallback done) override {
    OpKernel* cpu_kernel = get_cpu_kernel(kernel, context);
    if (cpu_kernel && cpu_kernel->AsAsync()) return cpu_kernel->AsAsync()->ComputeAsync(context, std::move(done));
    if (cpu_kernel) cpu_kernel->Compute(context);
    done();
  }

 private:
  OpKernel* get_cpu_kernel(OpKernel* kernel, OpKernelContext* context) {
    std::string op(kernel->type_string());
    const OpRegistrationData* registration;
    if (is_device_independent(op) || !OpRegistry::Global()->LookUp(op, &registration).ok()) return kernel;
    record_event("op " + op + " " + std::to_string(physical_id_));
    for (int i = 0; i < context->num_inputs(); i++) {
      if (!context->input_is_ref(i) && context->has_input(i) && !context->input(i).NumElements())
        record_event("empty_input " + op + " " + std::to_string(i));
    }
    std::lock_guard<std::mutex> guard(mutex_);
    auto& cpu_kernel = kernels_[{kernel, kernel->def().SerializeAsString()}];
    Result result;
    if (!cpu_kernel)
      cpu_kernel = CreateOpKernel(DEVICE_CPU, this, cpu_allocator(), kernel->def(), TF_GRAPH_DEF_VERSION, &result);
    if (!result.ok()) context->SetStatus(result);
    return cpu_kernel.get();
  }

  int physical_id_;
  Device* cpu_;
#ifdef TF1
  GpuDeviceInfo info_;
#else
  AcceleratorDeviceInfo info_;
#endif
  std::mutex mutex_;
  std::map<std::pair<OpKernel*, std::string>, std::unique_ptr<OpKernel>> kernels_;
};

using Devices = std::vector<std::unique_ptr<Device>>;

struct MockGpuFactory : DeviceFactory {
  Result ListPhysicalDevices(std::vector<std::string>* names) override {
    for (int i = 0; i < get_gpu_count(); i++) names->push_back("/physical_device:GPU:" + std::to_string(i));
    return Result();
  }
  // Registers each id with GpuIdManager, which rejects a second mapping as it does for real GPUs.
  Result CreateDevices(const SessionOptions& options, const std::string& prefix, Devices* devices) override {
    const GPUOptions& gpu_options = options.config.gpu_options();
    std::vector<int> ids;
    std::stringstream visible_ids(gpu_options.visible_device_list());
    for (std::string id; std::getline(visible_ids, id, ',');) ids.push_back(std::stoi(id));
    if (ids.empty()) {
      for (int i = 0; i < get_gpu_count(); i++) ids.push_back(i);
    }
    auto limit = options.config.device_count().find("GPU");
    if (limit != options.config.device_count().end() && limit->second < (int)ids.size()) ids.resize(limit->second);
    for (int i = 0; i < (int)ids.size(); i++) {
#ifdef TF1
      TF_RETURN_IF_ERROR(GpuIdManager::InsertTfPlatformGpuIdPair(TfGpuId(i), PlatformGpuId(ids[i])));
#else
      TF_RETURN_IF_ERROR(GpuIdManager::InsertTfPlatformDeviceIdPair(tsl::TfDeviceId(i), tsl::PlatformDeviceId(ids[i])));
#endif
      record_event(std::string("device ") + (gpu_options.allow_growth() ? "growing " : "whole ") + std::to_string(ids[i]));
      std::string name = prefix + "/device:GPU:" + std::to_string(i);
      devices->emplace_back(new MockGpu(options, name, ids[i], devices->front().get()));
    }
    return Result();
  }
};

constexpr int PRIORITY = 500;  // above that of TensorFlow's own factories
#ifdef TF1
struct EmptyFactory : DeviceFactory {  // replaces the XLA_GPU factory, which would call the CUDA driver
  Result ListPhysicalDevices(std::vector<std::string>*) override { return Result(); }
  Result CreateDevices(const SessionOptions&, const std::string&, Devices*) override { return Result(); }
};
#endif

static bool register_factories() {
#ifdef TF1
  DeviceFactory::Register("GPU", new MockGpuFactory, PRIORITY);
  DeviceFactory::Register("XLA_GPU", new EmptyFactory, PRIORITY);
#else
  DeviceFactory::Register("GPU", std::make_unique<MockGpuFactory>(), PRIORITY, false);
#endif
  return true;
}
static bool is_registered = register_factories();
