// Replaces a CUDA kernel by the CPU's, run on the same memory. Everything above the CUDA dispatch key is torch's own.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include <span>

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using Values = std::span<IValue>;

extern "C" long standin_launched, standin_asserted;
extern "C" long standin_float32_products, standin_float16_products, standin_bfloat16_products;

namespace {

// As in startup/t4_kernels.py, which says what each means.
enum Trait { TAKES_HOST_TENSORS = 1, WAITS = 2, RANDOM = 4, COPIES = 8, INDEXES = 16, PRODUCT = 32 };

// Where a CPU kernel checks a value and raises one of these, CUDA's kernel asserts.
constexpr const char* ASSERTS[] = {
    "is out of bounds", "index out of range",          "out of DATA bounds",
    "between 0 and 1",  "probability tensor contains", "invalid multinomial",
};

// The layers that have already seen this call, and must not see the CPU kernel's inner calls.
const c10::DispatchKeySet UPPER_LAYERS =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
    c10::DispatchKeySet({DispatchKey::Python, DispatchKey::PythonTLSSnapshot, DispatchKey::PythonDispatcher,
                         DispatchKey::FuncTorchDynamicLayerFrontMode, DispatchKey::FuncTorchDynamicLayerBackMode});

template <class Change>
IValue map_tensors(const IValue& value, Change change) {
  auto if_defined = [&](const Tensor& tensor) -> Tensor { return tensor.defined() ? change(tensor) : tensor; };
  if (value.isTensor()) return if_defined(value.toTensor());
  if (value.isTensorList()) {
    c10::List<Tensor> changed;
    for (const Tensor& tensor : value.toTensorVector()) changed.push_back(if_defined(tensor));
    return changed;
  }
  if (value.isOptionalTensorList()) {
    c10::List<std::optional<Tensor>> changed;
    for (const IValue& item : value.toListRef())
      changed.push_back(item.isTensor() ? std::optional(if_defined(item.toTensor())) : std::nullopt);
    return changed;
  }
  return value;
}

Tensor view_like(const Tensor& like, c10::Storage storage, DispatchKey device) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(device), like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

// The CPU tensors that share memory with one call's CUDA tensors. What is aliased there is aliased here.
class Twins {
 public:
  Tensor on_host(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    for (auto& [device, host] : tensors_)
      if (device.is_same(tensor)) return host;
    return tensors_.emplace_back(tensor, view_like(tensor, on_host(tensor.storage()), DispatchKey::CPU)).second;
  }

  Tensor on_device(const Tensor& result) {
    if (result.is_cuda()) return result;
    for (auto& [device, host] : tensors_)
      if (host.is_same(result)) return device;
    for (auto& [device, host] : storages_)
      if (host.is_alias_of(result.storage())) return view_like(result, device, DispatchKey::CUDA);
    // A new result goes through CUDA's allocator, which counts it.
    auto copy = at::empty_strided(result.sizes(), result.strides(), result.options().device(c10::kCUDA));
    if (copy.numel()) memcpy(copy.data_ptr(), result.data_ptr(), copy.storage().nbytes());
    return copy;
  }

  // The CPU kernel may have resized an `out=` tensor.
  void copy_resizes_back() {
    for (auto& [device, host] : tensors_) {
      auto storage = device.storage();
      if (host.storage().data() != storage.data()) {
        size_t bytes = host.storage().nbytes();
        storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
        storage.set_nbytes(bytes);
        memcpy(storage.mutable_data(), host.storage().data(), bytes);
      }
      if (host.sizes() != device.sizes() || host.strides() != device.strides())
        device.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }

  // The dtype of all the tensors, if they share one of 16 bits.
  std::optional<c10::ScalarType> narrow_dtype() const {
    if (tensors_.empty()) return std::nullopt;
    auto dtype = tensors_.front().first.scalar_type();
    for (auto& [device, host] : tensors_)
      if (device.scalar_type() != dtype) return std::nullopt;
    return dtype == c10::kHalf || dtype == c10::kBFloat16 ? std::optional(dtype) : std::nullopt;
  }

 private:
  c10::Storage on_host(const c10::Storage& storage) {
    for (auto& [device, host] : storages_)
      if (device.is_alias_of(storage)) return host;
    c10::DataPtr borrowed(storage.mutable_data(), c10::Device(c10::kCPU));
    c10::Storage host({}, storage.nbytes(), std::move(borrowed), c10::GetCPUAllocator(), /*resizable=*/true);
    return storages_.emplace_back(storage, host).second;
  }

  std::vector<std::pair<Tensor, Tensor>> tensors_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
};

// While this lives, the CPU's random numbers follow a CUDA generator's seed and offset. Its own state then returns.
class BorrowedRandomness {
 public:
  explicit BorrowedRandomness(at::Generator source) {
    if (!source.defined()) source = at::detail::getCUDAHooks().getDefaultGenerator(0);
    host_.set_current_seed(source.current_seed() * 2654435761u + source.get_offset() + 1);
    source.set_offset(source.get_offset() + 4);  // CUDA's offsets are multiples of 4
  }
  ~BorrowedRandomness() { host_.set_state(state_before_); }

 private:
  at::Generator host_ = at::detail::getDefaultCPUGenerator();
  Tensor state_before_ = host_.get_state();
};

// copy_(to, from, non_blocking)
bool copy_waits(Values arguments) {
  const Tensor &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
  return to.is_cuda() != from.is_cuda() && !arguments[2].toBool() && to.numel();
}

// index(self, indices) and _index_put_impl_(self, indices, values, ...). Indices on the host must be copied, and a mask
// must be counted, unless it only marks where one number goes.
bool indexing_waits(Values arguments) {
  bool fills = arguments.size() > 2 && arguments[2].isTensor() && arguments[2].toTensor().is_cpu() &&
               arguments[2].toTensor().numel() == 1;
  bool waits = false;
  map_tensors(arguments[1], [&](const Tensor& index) {
    waits |= index.is_cpu() || (index.scalar_type() == c10::kBool && !fills);
    return index;
  });
  return waits;
}

void count_product(c10::ScalarType dtype) {
  if (dtype == c10::kFloat) standin_float32_products++;
  if (dtype == c10::kHalf) standin_float16_products++;
  if (dtype == c10::kBFloat16) standin_bfloat16_products++;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  try {
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  } catch (const c10::Error& error) {
    const char* message = error.what_without_backtrace();
    for (const char* fragment : ASSERTS) {
      if (!strstr(message, fragment)) continue;
      fprintf(stderr, "device-side assert in %s: %s\n", op.schema().name().c_str(), message);
      standin_asserted = 1;
      C10_CUDA_CHECK(cudaErrorAssert);
    }
    throw;
  }
}

class CpuTwin : public c10::OperatorKernel {
 public:
  explicit CpuTwin(int traits) : traits_(traits) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    c10::impl::ExcludeDispatchKeyGuard unseen(UPPER_LAYERS);
    // The results take the arguments' place on the stack.
    size_t first = stack->size() - op.schema().arguments().size();
    auto top = [&] { return Values(*stack).subspan(first); };

    bool waits = has(WAITS) || (has(COPIES) && copy_waits(top())) || (has(INDEXES) && indexing_waits(top()));
    Tensor destination = has(COPIES) ? top()[0].toTensor() : Tensor();
    Twins twins;
    at::Generator generator = move_to_host(op, top(), twins);

    if (standin_asserted) C10_CUDA_CHECK(cudaErrorAssert);
    standin_launched++;
    if (has(PRODUCT)) count_product(top()[0].toTensor().scalar_type());
    if (waits) c10::cuda::stream_synchronize(nullptr);

    std::optional<BorrowedRandomness> randomness;
    if (has(RANDOM)) randomness.emplace(generator);
    auto narrow = has(PRODUCT) ? twins.narrow_dtype() : std::nullopt;
    if (narrow) convert(top(), c10::kFloat);
    run_on_cpu(op, stack);
    if (narrow) convert(top(), *narrow);

    twins.copy_resizes_back();
    for (IValue& result : top())
      result = has(COPIES) ? destination : map_tensors(result, [&](const Tensor& each) { return twins.on_device(each); });
  }

 private:
  bool has(Trait trait) const { return traits_ & trait; }

  static void convert(Values values, c10::ScalarType dtype) {
    for (IValue& value : values) value = map_tensors(value, [&](const Tensor& each) { return each.to(dtype); });
  }

  // Returns the generator that was among the arguments, if any.
  at::Generator move_to_host(const c10::OperatorHandle& op, Values arguments, Twins& twins) const {
    at::Generator generator;
    for (IValue& argument : arguments) {
      if (argument.isDevice()) {
        argument = c10::Device(c10::kCPU);
      } else if (argument.isGenerator()) {
        generator = argument.toGenerator();
        TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
        argument = IValue();
      } else {
        bool may_be_on_host = has(TAKES_HOST_TENSORS) || has(COPIES) || (has(INDEXES) && argument.isList());
        argument = map_tensors(argument, [&](const Tensor& each) {
          TORCH_CHECK(each.is_cuda() || each.dim() == 0 || may_be_on_host,
                      "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu! (",
                      op.schema().name(), ")");
          return twins.on_host(each);
        });
      }
    }
    return generator;
  }

  int traits_;
};

}  // namespace

extern "C" void standin_replace_kernel(const char* name, const char* overload, int traits) {
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<CpuTwin>(traits));
  // The handle is never deleted, since that would bring CUDA's kernel back.
  new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
      {name, overload}, DispatchKey::CUDA, std::move(kernel), std::nullopt, nullptr, "the stand-in GPU"));
}
