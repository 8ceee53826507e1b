// torch's CUDA kernels cannot run without a GPU, so each operator's CPU kernel takes their place, on the same
// memory and in stream order. As on a GPU, the caller goes on while the stream is busy.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <cuda_runtime_api.h>

#include <set>

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using Values = std::vector<IValue>;
using Conversion = std::function<Tensor(const Tensor&)>;

extern "C" void simulated_arithmetic(cudaStream_t stream, double operations);

namespace {

// These only allocate, or copy through the runtime.
const std::set<std::string> WITHOUT_KERNELS = {
    "aten::empty",         "aten::empty_strided", "aten::resize_",   "aten::set_",
    "aten::record_stream", "aten::is_set_to",     "aten::is_pinned", "aten::_local_scalar_dense",
};

Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) {
    // A scalar, which a kernel takes by value.
    Tensor copy = tensor.clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
      copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    return copy;
  }
  auto options = at::TensorOptions(tensor.scalar_type());
  // An empty tensor may be an output that the kernel has yet to size.
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), options);
  return at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(), options);
}

Tensor blank(const Tensor& tensor) {
  return tensor.is_cuda() ? at::zeros_like(on_host(tensor)) : on_host(tensor);
}

IValue convert(const IValue& value, const Conversion& conversion) {
  if (value.isTensor() && value.toTensor().defined()) return conversion(value.toTensor());
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (value.isGenerator()) return IValue();
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(convert(item, conversion));
  return list;
}

Values convert(const Values& values, const Conversion& conversion) {
  Values converted;
  for (const IValue& value : values) converted.push_back(convert(value, conversion));
  return converted;
}

std::vector<Tensor> tensors_in(const Values& values) {
  std::vector<Tensor> found;
  convert(values, [&](const Tensor& tensor) { return found.push_back(tensor), tensor; });
  return found;
}

// The arguments that an operator changes, and the results that it makes.
std::vector<Tensor> written(const c10::FunctionSchema& schema, const Values& arguments,
                            const Values& results) {
  Values values;
  for (size_t index = 0; index < arguments.size(); index++)
    if (schema.is_mutable({c10::SchemaArgType::input, index})) values.push_back(arguments[index]);
  for (size_t index = 0; index < results.size(); index++)
    if (!schema.returns()[index].alias_info()) values.push_back(results[index]);
  return tensors_in(values);
}

struct Run {
  Values results;
  std::vector<Tensor> written;
};

Run run_on_cpu(const OperatorHandle& op, const Values& arguments) {
  at::AutoDispatchBelowADInplaceOrView plain_tensors;
  Values stack = arguments;
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return {stack, written(op.schema(), arguments, stack)};
}

void deliver(const std::vector<Tensor>& sources, const std::vector<Tensor>& targets) {
  for (size_t index = 0; index < sources.size(); index++)
    if (sources[index].const_data_ptr() != targets[index].const_data_ptr())
      targets[index].copy_(sources[index]);
}

// Runs the operator on zeros, to learn the shapes of its results before its inputs are ready.
std::optional<Run> rehearse(const OperatorHandle& op, const Values& arguments) {
  // These wait for the GPU on real hardware too, but for random numbers, which must not be drawn twice.
  for (auto tag :
       {at::Tag::data_dependent_output, at::Tag::dynamic_output_shape, at::Tag::nondeterministic_seeded})
    if (op.hasTag(tag)) return {};
  try {
    return run_on_cpu(op, convert(arguments, blank));
  } catch (const c10::Error&) {
    return {};
  }
}

c10::Device device_of(const Values& arguments) {
  for (const Tensor& tensor : tensors_in(arguments))
    if (tensor.is_cuda()) return tensor.device();
  for (const IValue& value : arguments)
    if (value.isDevice() && value.toDevice().has_index()) return value.toDevice();
  return c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice();
}

// The results as the caller gets them: its own arguments, or new tensors on the GPU.
Values allocate(const c10::FunctionSchema& schema, const Values& arguments, const Values& on_cpu,
                c10::Device device) {
  Values results;
  for (size_t index = 0; index < on_cpu.size(); index++) {
    if (auto alias = schema.returns()[index].alias_info()) {
      auto is_it = [&](const c10::Argument& each) {
        return each.alias_info() && *each.alias_info() == *alias;
      };
      auto& declared = schema.arguments();
      results.push_back(arguments[std::find_if(declared.begin(), declared.end(), is_it) - declared.begin()]);
    } else {
      results.push_back(convert(on_cpu[index], [&](const Tensor& like) {
        return at::empty_strided(like.sizes(), like.strides(), like.options().device(device));
      }));
    }
  }
  return results;
}

void enqueue(cudaStream_t stream, std::function<void()> work) {
  using Work = std::function<void()>;
  cudaLaunchHostFunc(
      stream, [](void* data) { (*std::unique_ptr<Work>(static_cast<Work*>(data)))(); }, new Work(work));
}

void kernel(const OperatorHandle& op, Values* stack) {
  Values arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  c10::Device device = device_of(arguments);
  c10::DeviceGuard on_device(device);
  c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
  auto stream = static_cast<cudaStream_t>(cuda.getStreamNativeHandle(cuda.getStream(device)));

  Values inputs = convert(arguments, on_host);
  auto rehearsal = cudaStreamQuery(stream) == cudaSuccess ? std::nullopt : rehearse(op, arguments);
  if (!rehearsal) cudaStreamSynchronize(stream);
  Run run = rehearsal ? *rehearsal : run_on_cpu(op, inputs);

  Values results = allocate(op.schema(), arguments, run.results, device);
  std::vector<Tensor> targets;
  for (const Tensor& tensor : written(op.schema(), arguments, results)) {
    if (auto sizes = run.written[targets.size()].sizes(); sizes != tensor.sizes()) tensor.resize_(sizes);
    targets.push_back(tensor.is_cuda() ? on_host(tensor) : tensor);
  }
  if (rehearsal)
    enqueue(stream, [=] { deliver(run_on_cpu(op, inputs).written, targets); });
  else
    deliver(run.written, targets);
  if (op.schema().name() == "aten::mm")
    simulated_arithmetic(stream, 2.0 * arguments[0].toTensor().numel() * arguments[1].toTensor().size(1));
  stack->insert(stack->end(), results.begin(), results.end());
}

// torch's own copy needs a kernel only within the GPUs, and only to convert or to rearrange.
void copy(const OperatorHandle& op, Values* stack) {
  const Tensor &target = stack->end()[-3].toTensor(), &source = stack->end()[-2].toTensor();
  bool alike = target.dtype() == source.dtype() && target.sizes() == source.sizes();
  bool plain = alike && target.is_contiguous() && source.is_contiguous();
  if (target.is_cuda() && source.is_cuda() && !plain) return kernel(op, stack);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

bool computes(const OperatorHandle& op) {
  auto is_view = [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  };
  auto& name = op.schema().name();
  return name.rfind("aten::", 0) == 0 && !WITHOUT_KERNELS.count(name) &&
         std::none_of(op.schema().returns().begin(), op.schema().returns().end(), is_view);
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" void replace_cuda_kernels() {
  Silence silence;  // torch warns of each kernel that is replaced
  c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  auto& dispatcher = c10::Dispatcher::singleton();
  auto replace = [&](const c10::OperatorName& name, c10::KernelFunction function) {
    // Dropping the handle would undo it.
    new auto(
        dispatcher.registerImpl(name, c10::DispatchKey::CUDA, function, std::nullopt, nullptr, "simulated"));
  };
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (op && op->hasKernelForDispatchKey(c10::DispatchKey::CUDA) && computes(*op))
      replace(name, c10::KernelFunction::makeFromBoxedFunction<&kernel>());
  }
  replace({"aten::copy_", ""}, c10::KernelFunction::makeFromBoxedFunction<&copy>());
}
