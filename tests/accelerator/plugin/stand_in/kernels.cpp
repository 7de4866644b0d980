// Every operator on the stand-in: PyTorch's CPU kernel, run on the device's bytes under CUDA's rules.
#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "runtime.h"

namespace stand_in {
namespace {

using at::Tensor;
using Names = std::set<std::string>;
const c10::DispatchKeySet ON_CPU(c10::DispatchKey::CPU), ON_DEVICE(c10::DispatchKey::PrivateUse1);
const c10::DispatchKeySet ABOVE_KERNELS = c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
const Names INDEXING{"aten::index", "aten::_index_put_impl_"};
const Names LAYOUT_ONLY{"aten::set_", "aten::resize_", "aten::is_set_to"};

bool on_device(const Tensor& tensor) { return tensor.defined() && tensor.device().type() == TYPE; }

void lay_out(const Tensor& tensor, const Tensor& like) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
}

Tensor over(c10::Storage storage, c10::DispatchKeySet keys, const Tensor& like) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  lay_out(tensor, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// One kernel's view of its operands as CPU tensors, and the way back.
struct Launch {
  std::string name;
  Moment at = state.launch();
  std::vector<std::pair<c10::Storage, c10::Storage>> storages;
  std::vector<std::pair<Tensor, Tensor>> tensors;

  void use(const Tensor& tensor, bool writes) {
    Block* block = block_of(tensor.storage().data_ptr());
    if (!block || !tensor.numel() || LAYOUT_ONLY.count(name)) return;
    int64_t begin = tensor.storage_offset() * tensor.itemsize();
    int64_t extent = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
    state.use(*block, {at, begin, begin + extent, writes}, name);
  }

  c10::Storage lower(const c10::Storage& storage) {
    for (auto& [far, near] : storages)
      if (far.is_alias_of(storage)) return near;
    Block* block = block_of(storage.data_ptr());
    c10::DataPtr bytes(block ? block->bytes : nullptr, c10::DeviceType::CPU);
    c10::Storage near({}, storage.nbytes(), std::move(bytes), c10::GetAllocator(c10::DeviceType::CPU), true);
    return storages.emplace_back(storage, near).second;
  }

  Tensor lower(const Tensor& tensor, bool writes) {
    use(tensor, writes);
    for (auto& [far, near] : tensors)
      if (far.is_same(tensor)) return near;
    return tensors.emplace_back(tensor, over(lower(tensor.storage()), ON_CPU, tensor)).second;
  }

  c10::Storage lift(const c10::Storage& storage) {
    auto known = std::find_if(storages.begin(), storages.end(), [&](auto& pair) { return pair.second.is_alias_of(storage); });
    bool is_new = known == storages.end();
    c10::Storage far = is_new ? storages.emplace_back(c10::Storage({}, 0, &device_memory, true), storage).first : known->first;
    if (storage.nbytes() > far.nbytes()) {
      far.set_data_ptr_noswap(device_memory.allocate(storage.nbytes()));
      far.set_nbytes(storage.nbytes());
      Block& block = *block_of(far.data_ptr());
      std::memcpy(block.bytes, storage.data(), storage.nbytes());
      state.use(block, {at, 0, block.size, true}, name);
    }
    return far;
  }

  Tensor lift(const Tensor& tensor) {
    for (auto& [far, near] : tensors)
      if (near.is_same(tensor)) return far;
    return tensor.defined() ? over(lift(tensor.storage()), ON_DEVICE, tensor) : tensor;
  }

  // A kernel may have resized an operand, or given it another storage.
  void follow_operands() {
    for (auto& [far, near] : tensors) {
      c10::Storage storage = lift(near.storage());
      if (!storage.is_alias_of(far.storage())) far.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      if (far.sizes() != near.sizes() || far.strides() != near.strides() || far.storage_offset() != near.storage_offset())
        lay_out(far, near);
    }
  }
};

c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) changed.push_back(map_tensors(element, change));
  return changed;
}

void count(int64_t& transfers, int64_t& bytes, const Tensor& tensor) {
  Lock lock(state.mutex);
  ++transfers;
  bytes += tensor.numel() * tensor.itemsize();
}

void wait_for_stream() { state.host_waits(state.clock_of(current_stream)); }

bool is_device_assert(const std::string& name, const std::string& message) {
  auto says = [&](const char* words) { return message.find(words) != std::string::npos; };
  return name == "aten::_assert_async" || (!says("Dimension out of range") && (says("out of range") || says("out of bounds")));
}

void as_it_is(const c10::OperatorHandle& op, torch::jit::Stack* stack) { op.redispatchBoxed(ON_CPU, stack); }

void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const c10::AliasInfo* view = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  if (view && !view->isWrite()) return as_it_is(op, stack);

  c10::impl::ExcludeDispatchKeyGuard below(ABOVE_KERNELS);
  Launch launch{schema.name()};
  bool is_indexing = INDEXING.count(launch.name);
  bool waits = op.hasTag(at::Tag::data_dependent_output) || (op.hasTag(at::Tag::dynamic_output_shape) && !is_indexing);
  size_t first = stack->size() - schema.arguments().size(), place = first;
  for (const c10::Argument& argument : schema.arguments()) {
    c10::IValue& value = (*stack)[place++];
    bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    bool is_index = is_indexing && argument.name() == "indices";
    if (argument.name() == "output_size" && !value.isNone()) waits = false;
    if (argument.name() == "generator") {
      at::Generator generator = value.isNone() ? default_generator : value.toGenerator();
      TORCH_CHECK(generator.device().type() == TYPE, "Expected a 'standin' device type for generator but found '", generator.device(), "'");
      value = generator.get<Generator>()->next();
    } else if (value.isDevice()) {
      value = c10::Device(c10::DeviceType::CPU);
    } else if (value.isStorage()) {
      TORCH_CHECK(value.toStorage().device_type() == TYPE, "Attempted to set the storage of a tensor to a storage on a different device.");
      value = launch.lower(value.toStorage());
    } else {
      value = map_tensors(value, [&](const Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        if (on_device(tensor)) return launch.lower(tensor, writes);
        TORCH_CHECK(tensor.is_cpu() && !writes && (tensor.dim() == 0 || is_index),
                    "Expected all tensors to be on the same device, but found at least two devices, standin:0 and ",
                    tensor.device(), "! (argument ", argument.name(), " of ", launch.name, ")");
        if (tensor.dim()) {
          count(state.counts.to_device, state.counts.bytes_to_device, tensor);
          waits = true;
        }
        return tensor;
      });
    }
  }
  try {
    op.callBoxed(stack);
  } catch (const c10::Error& error) {
    if (is_device_assert(launch.name, error.msg())) state.is_dead = true;
    state.check_alive();
    throw;
  }
  launch.follow_operands();
  for (place = first; place < stack->size(); ++place)
    (*stack)[place] = map_tensors((*stack)[place], [&](const Tensor& tensor) { return launch.lift(tensor); });
  if (waits) wait_for_stream();
  Lock lock(state.mutex);
  if (!LAYOUT_ONLY.count(launch.name)) ++state.counts.kernels;
}

void copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  c10::impl::ExcludeDispatchKeyGuard below(ABOVE_KERNELS);
  if (!to.numel()) return;
  Launch launch{"aten::copy_"};
  Tensor source = on_device(from) ? launch.lower(from, false) : from;
  Tensor target = on_device(to) ? launch.lower(to, true) : to;
  if (on_device(from) && on_device(to)) {
    target.copy_(source);
    Lock lock(state.mutex);
    ++state.counts.kernels;
    return;
  }
  bool to_host = on_device(from);
  const Tensor& host = to_host ? to : from;
  Counts& counts = state.counts;
  count(to_host ? counts.to_host : counts.to_device, to_host ? counts.bytes_to_host : counts.bytes_to_device, host);
  auto address = static_cast<char*>(const_cast<void*>(host.const_data_ptr()));
  std::shared_ptr<char> pinned = state.pinned_at(address);
  if (pinned) state.deliver(state.clock_of(current_stream), pinned.get());
  target.copy_(source);
  if (non_blocking && pinned && host.is_non_overlapping_and_dense()) {
    Lock lock(state.mutex);
    state.transfers.push_back({launch.at, pinned, address, {address, address + host.nbytes()}, to_host});
    if (to_host) std::memset(address, POISON, host.nbytes());
  } else if (to_host || !non_blocking) {
    wait_for_stream();
  }
}

void copy_from(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  bool non_blocking = torch::jit::pop(*stack).toBool();
  Tensor to = torch::jit::pop(*stack).toTensor();
  copy(torch::jit::pop(*stack).toTensor(), to, non_blocking);
  stack->push_back(to);
}

void empty(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  bool is_strided = op.schema().name() == "aten::empty_strided";
  auto arguments = torch::jit::pop(*stack, 6);
  state.check_alive();
  c10::IValue& device = arguments[is_strided ? 4 : 3];
  if (device.isDevice()) Guard().setDevice(device.toDevice());
  c10::IValue& dtype = arguments[is_strided ? 2 : 1];
  auto type = dtype.isNone() ? c10::get_default_dtype_as_scalartype() : dtype.toScalarType();
  auto sizes = arguments[0].toIntVector();
  stack->push_back(Tensor(
      is_strided ? at::detail::empty_strided_generic(sizes, arguments[1].toIntVector(), &device_memory, ON_DEVICE, type)
                 : at::detail::empty_generic(sizes, &device_memory, ON_DEVICE, type, arguments[5].toOptional<at::MemoryFormat>())));
}

void record_stream(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  auto arguments = torch::jit::pop(*stack, 2);
  device_memory.recordStream(arguments[0].toTensor().storage().data_ptr(), arguments[1].toStream());
}

// As with CUDA, `tensor.data = ...` may cross to the CPU and back, so `module.to` keeps its parameters.
void can_take_data(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  auto arguments = torch::jit::pop(*stack, 2);
  stack->push_back(std::all_of(arguments.begin(), arguments.end(), [](const c10::IValue& value) {
    c10::DispatchKeySet keys = value.toTensor().key_set();
    return keys.has_all(ON_CPU) || keys.has_all(ON_DEVICE);
  }));
}

template <c10::BoxedKernel::BoxedKernelFunction* kernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(boxed<run>()); }
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }
// Their fallbacks resolve a view by copying it, which would never end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", boxed<can_take_data>());
}
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", boxed<can_take_data>());
  library.impl("empty.memory_format", boxed<empty>());
  library.impl("empty_strided", boxed<empty>());
  library.impl("_copy_from", boxed<copy_from>());
  library.impl("record_stream", boxed<record_stream>());
  // It has no generator among its arguments, but draws through an operator that has.
  library.impl("native_dropout", boxed<as_it_is>());
  // For an unknown device PyTorch refuses these, or computes them in another way.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "mse_loss"})
    library.impl(name, boxed<run>());
}

}  // namespace

extern "C" {
void install() {
  c10::SetAllocator(TYPE, &device_memory);
  c10::impl::registerDeviceGuard(TYPE, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}
Counts* counts() { return &state.counts; }
uint64_t* random_state() { return default_generator.get<Generator>()->words.data(); }
bool is_dead() { return state.is_dead; }
void limit_memory(int64_t bytes) { state.limit = state.allocated + bytes; }
void reset() {
  Lock lock(state.mutex);
  state.host = state.everything();
  std::erase_if(state.transfers, [](const Transfer& transfer) { return !transfer.to_host; });
  state.deliver(state.host);
  state.counts = {};
  state.limit = CAPACITY;
  state.peak = state.allocated;
  state.is_dead = false;
}
}

}  // namespace stand_in
