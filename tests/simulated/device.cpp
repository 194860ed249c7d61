// A simulated accelerator on torch's PrivateUse1 key. Its tensors are plain tensors in host memory. Each op is run by
// its CPU kernel, on CPU tensors that alias that memory.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <map>
#include <set>

// Python reads and writes these through ctypes. They are atomic since backward runs on a thread of its own.
extern "C" {
std::atomic<int64_t> sim_live_bytes{0}, sim_peak_bytes{0}, sim_capacity{INT64_MAX};
std::atomic<int64_t> sim_reads{0};  // times that the host would have waited for the device
std::atomic<int64_t> sim_lost{0}, sim_no_float64{0};
}

namespace {
using at::IntArrayRef;
using at::Tensor;
using c10::IValue;
using std::optional;
using torch::jit::Stack;

constexpr auto SIM = c10::DeviceType::PrivateUse1;
const c10::Device DEVICE(SIM, 0);
const c10::DispatchKeySet SIM_KEYS(c10::DispatchKey::PrivateUse1);

// ---- What torch asks of any back end

struct CountingAllocator final : c10::Allocator {
  static constexpr size_t HEADER = 64;  // holds the block's size, and keeps its data aligned

  static void release(void* block) {
    sim_live_bytes -= *static_cast<int64_t*>(block);
    free(block);
  }

  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK_WITH(OutOfMemoryError, bytes == 0 || sim_live_bytes + int64_t(bytes) <= sim_capacity,
                     "The simulated device is out of memory. Tried to allocate ", bytes, " bytes.");
    char* block = static_cast<char*>(aligned_alloc(HEADER, HEADER + (bytes + HEADER - 1) / HEADER * HEADER));
    TORCH_CHECK(block, "The host has no ", bytes, " bytes for the simulated device.");
    *reinterpret_cast<int64_t*>(block) = bytes;
    memset(block + HEADER, 0xFF, bytes);  // NaN in every float format, since a caching allocator hands out old values
    if ((sim_live_bytes += bytes) > sim_peak_bytes) sim_peak_bytes = sim_live_bytes.load();
    return {block + HEADER, block, &release, DEVICE};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} allocator;
REGISTER_ALLOCATOR(SIM, &allocator);

// One device with one stream, whose work is always done.
struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return SIM; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }  // autograd starts a thread for each
  c10::Device getDevice() const override { return DEVICE; }
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
  c10::Stream getStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, DEVICE); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override {}
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, c10::DeviceIndex) const noexcept override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceGuard);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};
const bool hooks_registered = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

// ---- Random numbers

// CPU kernels draw from the CPU's generator, so the device's state is lent to it for the length of a random op.
void swap_generators() {
  static auto device = at::detail::createCPUGenerator(0);
  auto host = at::detail::getDefaultCPUGenerator();
  auto host_state = host.get_state();
  host.set_state(device.get_state());
  device.set_state(host_state);
}

struct DeviceGeneratorInUse {
  DeviceGeneratorInUse() { swap_generators(); }
  ~DeviceGeneratorInUse() { swap_generators(); }
};

// ---- Device-side asserts

void check_not_lost() {
  constexpr int CUDA_ERROR_ASSERT = 710;
  if (sim_lost)
    throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, CUDA_ERROR_ASSERT,
                                "CUDA error: device-side assert triggered (on the simulated device)");
}

// CUDA checks shapes on the host, but values inside its kernels. The CPU's message tells which check has failed.
bool is_assert_on_cuda(const std::string& op, const std::string& cpu_message) {
  static const std::multimap<std::string, std::string> checks_of_values{
      {"aten::_assert_async", ""},
      {"aten::binary_cross_entropy", "should be between 0 and 1"},
      {"aten::gather", "out of bounds"},
      {"aten::index", "out of bounds"},
      {"aten::index_select", "out of range"},
      {"aten::multinomial", "invalid multinomial distribution"},
      {"aten::multinomial", "probability tensor contains"},
      {"aten::nll_loss_forward", "out of bounds"},
      {"aten::scatter", "out of bounds"},
  };
  auto [first, last] = checks_of_values.equal_range(op);
  return std::any_of(first, last, [&](auto& check) { return cpu_message.find(check.second) != std::string::npos; });
}

// ---- Tensors

bool is_on_device(const Tensor& tensor) { return tensor.defined() && tensor.device().type() == SIM; }

// A CPU tensor over the same memory.
Tensor host_alias(const Tensor& tensor) {
  if (!is_on_device(tensor)) return tensor;
  auto options = at::TensorOptions().dtype(tensor.dtype()).device(at::kCPU);
  if (tensor.numel() == 0) return at::empty_strided(tensor.sizes(), tensor.strides(), options);
  auto alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
  auto* storage = alias.storage().unsafeGetStorageImpl();
  storage->set_allocator(c10::GetAllocator(at::kCPU));
  storage->set_resizable(true);  // mse_loss grows its result, then shrinks it
  alias._set_conj(tensor.is_conj());
  return alias;
}

at::ScalarType supported(optional<at::ScalarType> given) {
  auto dtype = c10::dtype_or_default(given);
  TORCH_CHECK_TYPE(!sim_no_float64 || dtype != at::kDouble,
                   "Cannot convert a MPS Tensor to float64 dtype (on the simulated device)");
  return dtype;
}

Tensor empty(IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device>,
             optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, SIM_KEYS, supported(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<at::ScalarType> dtype, optional<at::Layout>,
                     optional<at::Device>, optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, SIM_KEYS, supported(dtype));
}

Tensor device_copy(const Tensor& tensor) {
  if (!tensor.defined() || is_on_device(tensor)) return tensor;
  auto dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  auto copy = empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, {}, {});
  host_alias(copy).copy_(dense);
  return copy;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  check_not_lost();
  if (is_on_device(from) != is_on_device(to) && !non_blocking) ++sim_reads;  // CUDA waits in either direction
  c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  host_alias(to).copy_(host_alias(from));
  return to;
}

at::Scalar item(const Tensor& tensor) {
  check_not_lost();
  ++sim_reads;
  return host_alias(tensor).item();
}

const Tensor& resize_in_place(const Tensor& tensor, IntArrayRef size, optional<at::MemoryFormat> format) {
  if (tensor.sizes() != size) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  const auto& storage = tensor.storage();
  size_t needed = (tensor.numel() + tensor.storage_offset()) * tensor.itemsize();
  if (tensor.numel() > 0 && needed > storage.nbytes()) {
    auto grown = allocator.allocate(needed);
    memcpy(grown.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(grown));
    storage.set_nbytes(needed);
  }
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, at::Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  if (stride.data()) {
    impl->set_sizes_and_strides(size, stride, offset);
  } else {
    impl->set_sizes_contiguous(size);
    impl->set_storage_offset(offset);
  }
  return tensor;
}

// `module.to(device)` keeps its parameters only if this holds, as it does between the CPU and CUDA.
bool can_swap_data(const Tensor& first, const Tensor& second) { return first.layout() == second.layout(); }

// ---- Every other op

template <class Function>
IValue map_tensors(const IValue& value, Function function) {
  if (value.isTensor()) return function(value.toTensor());
  if (value.isTensorList()) {
    c10::List<Tensor> mapped;
    for (const auto& tensor : value.toTensorVector()) mapped.push_back(function(tensor));
    return mapped;
  }
  if (value.isOptionalTensorList()) {
    c10::List<optional<Tensor>> mapped;
    for (const auto& tensor : value.toOptionalTensorVector())
      mapped.push_back(tensor ? optional(function(*tensor)) : std::nullopt);
    return mapped;
  }
  return value;
}

// CUDA takes indices from the CPU, and a 0-dimensional tensor where it stands for a number.
bool may_be_on_host(const std::string& op, const c10::Argument& argument, const Tensor& tensor) {
  bool written = argument.alias_info() && argument.alias_info()->isWrite();
  bool is_number = tensor.dim() == 0 && !written && op != "aten::cat" && op != "aten::stack";
  return is_number || argument.name() == "indices";
}

IValue host_argument(const std::string& op, const c10::Argument& argument, const IValue& value) {
  if (value.isDevice()) return c10::Device(at::kCPU);
  return map_tensors(value, [&](const Tensor& tensor) {
    TORCH_CHECK(!tensor.defined() || is_on_device(tensor) || may_be_on_host(op, argument, tensor),
                "Expected all tensors to be on the same device, but ", argument.name(), " of ", op,
                " is on cpu and others are on sim:0");
    return host_alias(tensor);
  });
}

void call_cpu_kernel(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void launch(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  optional<DeviceGeneratorInUse> generator;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) generator.emplace();
  try {
    call_cpu_kernel(op, stack);
  } catch (const c10::Error& error) {
    if (is_assert_on_cuda(op.schema().name(), error.msg())) sim_lost = 1;
    check_not_lost();  // at once, as under CUDA_LAUNCH_BLOCKING=1
    throw;
  }
}

// A kernel that resizes its out= argument has resized only the alias.
void follow_resize(const Tensor& tensor, const Tensor& alias) {
  if (is_on_device(tensor) && (tensor.sizes() != alias.sizes() || tensor.data_ptr() != alias.data_ptr()))
    host_alias(resize_in_place(tensor, alias.sizes(), {})).copy_(alias);
}

// An in-place or out= op returns one of its arguments.
optional<size_t> argument_returned_as(const c10::FunctionSchema& schema, size_t result) {
  if (const auto* alias = schema.returns()[result].alias_info())
    for (size_t i = 0; i < schema.arguments().size(); ++i)
      if (schema.arguments()[i].alias_info() && *schema.arguments()[i].alias_info() == *alias) return i;
  return std::nullopt;
}

void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  static const std::set<std::string> read_by_host{"aten::equal", "aten::masked_select", "aten::nonzero"};
  check_not_lost();
  const auto& schema = op.schema();
  const size_t count = schema.arguments().size(), first = stack->size() - count;
  const std::vector<IValue> given(stack->begin() + first, stack->end());
  for (size_t i = 0; i < count; ++i) (*stack)[first + i] = host_argument(schema.name(), schema.arguments()[i], given[i]);
  const std::vector<IValue> aliases(stack->begin() + first, stack->end());

  launch(op, stack);

  sim_reads += read_by_host.count(schema.name());
  for (size_t i = 0; i < count; ++i)
    if (given[i].isTensor()) follow_resize(given[i].toTensor(), aliases[i].toTensor());
  for (size_t r = 0; r < schema.returns().size(); ++r) {
    auto& result = (*stack)[first + r];
    auto argument = argument_returned_as(schema, r);
    result = argument ? given[*argument] : map_tensors(result, device_copy);
  }
}
}  // namespace

extern "C" void sim_swap_generators() { swap_generators(); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("_local_scalar_dense", item);
  m.impl("resize_", resize_in_place);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("_has_compatible_shallow_copy_type", can_swap_data);
  // These touch no memory, so the CPU's kernels serve as they are.
  for (auto op : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
                  "set_.source_Tensor", "set_.source_Storage", "is_set_to"})
    m.impl(op, torch::CppFunction::makeFromBoxedFunction<&call_cpu_kernel>());
  // CUDA has a kernel for each. Without one, torch prefers a generic version to the fallback, which raises or
  // splits the op into others.
  for (auto op : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "addmm", "mm", "bmm",
                  "multinomial", "binary_cross_entropy"})
    m.impl(op, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}
