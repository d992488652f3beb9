#include "ops/user_kernel.h"

#include <ATen/Context.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <unordered_map>

#include "ir/walk.h"
#include "ops/launch.h"
#include "passes/pipeline.h"
#include "runtime/overlap.h"

namespace tile {
namespace {

constexpr size_t kPlansPerThread = 4096;

std::atomic<int64_t> kernels_made = 0;

// Gives an address to a tensor that is None, or not yet allocated.
alignas(Variants::kVectorBytes) std::byte absent_tensor;

// All that a plan depends on: everything about a call but the tensors' contents and the high bits of their addresses.
using CallKey = c10::SmallVector<int64_t, 64>;

struct HashCallKey {
  size_t operator()(const CallKey& key) const {
    uint64_t hash = 0;
    for (const int64_t word : key) hash = std::rotl(hash, 23) + word;
    return hash;
  }
};

void describe(const Argument& argument, CallKey& key) {
  if (argument.tensor == nullptr) {
    const c10::Scalar& number = argument.number;
    const Scalar widest = number.type() == c10::kUInt64 ? Scalar::U64 : Scalar::I64;
    key.append(
        {-1 - static_cast<int64_t>(number.type()), bits_of(number, number.isFloatingPoint() ? Scalar::F64 : widest)});
    return;
  }
  const at::TensorBase& tensor = *argument.tensor;
  const c10::IntArrayRef sizes = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  const auto rank = static_cast<int64_t>(sizes.size());
  key.push_back(rank << 32 | static_cast<int64_t>(tensor.scalar_type()) << 16 | (tensor.get_device() + 1));
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    key.push_back(sizes[dim]);
    key.push_back(strides[dim]);
  }
}

Footprint footprint_of(const at::TensorBase& tensor, void* address) {
  return {reinterpret_cast<int64_t>(address), tensor.element_size(), tensor.sizes(), tensor.strides()};
}

struct OutputPlan {
  Shape sizes;
  Shape strides;
  int64_t elements = 1;  // of storage

  explicit OutputPlan(const TensorLayout& layout) {
    for (size_t dim = 0; dim < layout.sizes.size(); ++dim) {
      sizes.push_back(layout.sizes[dim].expect_int());
      strides.push_back(layout.strides[dim].expect_int());
      elements += (sizes[dim] - 1) * strides[dim];
    }
    if (element_count(sizes) == 0) elements = 0;
  }

  at::TensorBase allocate(c10::ScalarType dtype, c10::Device place) const {
    at::TensorBase tensor = allocate_tensor({elements}, dtype, place);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
    return tensor;
  }
};

}  // namespace

struct UserKernel::Plan {
  std::unique_ptr<Launch> launch;
  std::vector<OutputPlan> outputs;
};

UserKernel::UserKernel(Signature signature, Program program, std::vector<size_t> outputs,
                       std::optional<c10::DeviceType> target)
    : serial_(++kernels_made),
      signature_(std::move(signature)),
      variants_(std::move(program)),
      uses_(variants_.program().tensors.size()),
      outputs_(std::move(outputs)),
      target_(target) {
  const std::vector<Buffer>& tensors = variants_.program().tensors;
  for (const Kernel& kernel : variants_.program().kernels) {
    for (const Access& access : accesses(kernel.body)) {
      const auto tensor = std::ranges::find(tensors, access.buffer->base ? access.buffer->base : access.buffer);
      if (tensor == tensors.end()) continue;
      Use& use = uses_[tensor - tensors.begin()];
      use = {.touched = true, .written = use.written || access.writes};
    }
  }
}

c10::Device UserKernel::default_place() const {
  if (current_simulation() != nullptr || target_ == c10::kCPU || !at::hasCUDA()) return c10::kCPU;
  at::globalContext().lazyInitDevice(c10::kCUDA);
  return c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice();
}

UserKernel::Outputs UserKernel::call(std::span<const Argument> arguments, const CallOptions& options) const {
  c10::SmallVector<void*, 16> addresses(uses_.size(), &absent_tensor);
  std::optional<c10::Device> first_place;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].tensor == nullptr) continue;
    addresses[signature_.slot_of(i)] = address_of(i, *arguments[i].tensor);
    if (!first_place) first_place = arguments[i].tensor->device();
  }
  const c10::Device place = first_place ? *first_place : options.stream ? options.stream->device() : default_place();
  if (options.stream && options.stream->device() != place) {
    fail("{}: stream is on {}, but the tensors are on {}", signature_.name(), options.stream->device().str(),
         place.str());
  }
  const Plan& plan = plan_for(arguments, addresses, place, options.skip_check);
  if (!options.skip_check) check_disjoint(arguments, addresses);

  // Outputs and workspaces belong to the stream that is current when they are allocated.
  const c10::OptionalStreamGuard on_stream(options.stream);
  Outputs outputs;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    outputs.push_back(plan.outputs[i].allocate(signature_.parameters()[outputs_[i]].dtypes.front(), place));
    addresses[signature_.slot_of(outputs_[i])] = outputs.back().mutable_data_ptr();
  }
  run_on(place, *plan.launch, addresses);
  return outputs;
}

void* UserKernel::address_of(size_t parameter, const at::TensorBase& tensor) const {
  const std::string& name = signature_.parameters()[parameter].name;
  if (!tensor.is_cpu() && !tensor.is_cuda()) {
    fail("{}: {} is on device {}, but kernels run on cpu or cuda", signature_.name(), name, tensor.device().str());
  }
  const bool plain = tensor.has_storage() && tensor.layout() == c10::kStrided && !tensor.is_nested() &&
                     !tensor.unsafeGetTensorImpl()->is_python_dispatch() && !is_lazy(tensor);
  if (!plain) {
    fail("{}: {} does not hold its values plainly in memory. Pass an ordinary dense tensor.", signature_.name(), name);
  }
  check_storage(name, tensor);
  // Reading through const_data_ptr leaves copy-on-write storage shared.
  return use_of(parameter).written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
}

// Each thread keeps its own plans, so a repeated call takes no lock and checks nothing again.
const UserKernel::Plan& UserKernel::plan_for(std::span<const Argument> arguments, std::span<void* const> addresses,
                                             c10::Device place, bool skip_check) const {
  thread_local std::unordered_map<CallKey, Plan, HashCallKey> plans;
  CallKey key = {serial_, reinterpret_cast<int64_t>(&device_for(place)), skip_check ? 1 : 0};
  for (size_t i = 0; i < arguments.size(); ++i) {
    describe(arguments[i], key);
    key.push_back(first_twin(i, arguments, addresses));
  }
  for (const void* address : addresses) key.push_back(alignment_of(address));
  if (const auto found = plans.find(key); found != plans.end()) return found->second;

  Plan plan = make_plan(arguments, addresses, place, skip_check);
  if (plans.size() >= kPlansPerThread) plans.clear();
  return plans.emplace(std::move(key), std::move(plan)).first->second;
}

UserKernel::Plan UserKernel::make_plan(std::span<const Argument> arguments, std::span<void* const> addresses,
                                       c10::Device place, bool skip_check) const {
  Device& device = device_for(place);
  const Signature::Values values = signature_.solve(arguments);
  std::vector<int64_t> alignments;
  std::map<size_t, size_t> twins;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Parameter& parameter = signature_.parameters()[i];
    if (parameter.kind == Parameter::Kind::Number) continue;
    const size_t slot = signature_.slot_of(i);
    if (const size_t first = first_twin(i, arguments, addresses); first != i) twins[slot] = signature_.slot_of(first);
    alignments.push_back(alignment_of(addresses[slot]));
    const int64_t needed = device.target().element_alignment(variants_.program().tensors[slot]->scalar);
    if (alignments.back() < needed) {
      fail("{}: {} must start at a multiple of {} bytes. Pass a copy of it.", signature_.name(), parameter.name,
           needed);
    }
    if (skip_check && arguments[i].tensor != nullptr) continue;
    check_given(i, arguments[i].tensor, place);
    if (arguments[i].tensor != nullptr) signature_.check(i, *arguments[i].tensor, values);
  }
  const std::vector<int64_t> scalars = signature_.scalars(values);
  Plan plan;
  for (const size_t output : outputs_) plan.outputs.emplace_back(signature_.layout_of(output, values));
  Facts facts = variants_.facts_of(scalars, alignments);
  facts.twins = std::move(twins);
  plan.launch = variants_.compile(device, facts).bind(scalars);
  return plan;
}

void UserKernel::check_given(size_t parameter, const at::TensorBase* tensor, c10::Device place) const {
  const std::string& kernel = signature_.name();
  const std::string& name = signature_.parameters()[parameter].name;
  if (tensor == nullptr) {
    const bool allocated = std::ranges::contains(outputs_, parameter);
    if (!allocated && use_of(parameter).touched) fail("{}: {} is None, but the kernel uses it", kernel, name);
    return;
  }
  if (tensor->device() != place) {
    fail("{}: {} is on device {}, but the first tensor is on {}", kernel, name, tensor->device().str(), place.str());
  }
  const bool simulated = place.is_cpu() && current_simulation() != nullptr;
  if (target_ && *target_ != place.type() && !simulated) {
    fail("{}: {} is on device {}, but the kernel's target is {}. Move it, or leave the target out.", kernel, name,
         place.str(), c10::DeviceTypeName(*target_, /*lower_case=*/true));
  }
}

// The first parameter that may be, and is, the same elements as this one.
size_t UserKernel::first_twin(size_t parameter, std::span<const Argument> arguments,
                              std::span<void* const> addresses) const {
  const std::vector<Parameter>& parameters = signature_.parameters();
  const auto may_be_twin = [&](size_t i) {
    return parameters[i].may_overlap && parameters[i].kind == Parameter::Kind::Tensor &&
           arguments[i].tensor != nullptr && !variants_.program().tensors[signature_.slot_of(i)]->outside.defined();
  };
  if (!may_be_twin(parameter)) return parameter;
  const at::TensorBase& tensor = *arguments[parameter].tensor;
  for (size_t i = 0; i < parameter; ++i) {
    if (may_be_twin(i) && addresses[signature_.slot_of(i)] == addresses[signature_.slot_of(parameter)] &&
        parameters[i].dtypes == parameters[parameter].dtypes && arguments[i].tensor->sizes() == tensor.sizes() &&
        arguments[i].tensor->strides() == tensor.strides()) {
      return i;
    }
  }
  return parameter;
}

void UserKernel::check_disjoint(std::span<const Argument> arguments, std::span<void* const> addresses) const {
  const auto matters = [&](size_t i) {
    return arguments[i].tensor != nullptr && use_of(i).touched && arguments[i].tensor->numel() != 0;
  };
  const auto footprint = [&](size_t i) { return footprint_of(*arguments[i].tensor, addresses[signature_.slot_of(i)]); };
  for (size_t written = 0; written < arguments.size(); ++written) {
    if (!matters(written) || !use_of(written).written) continue;
    for (size_t other = 0; other < arguments.size(); ++other) {
      if (other == written || !matters(other) || !overlap(footprint(written), footprint(other))) continue;
      if (first_twin(written, arguments, addresses) == first_twin(other, arguments, addresses)) continue;
      fail(
          "{0}: {1} is written, and shares memory with {2}. Pass a copy. With T.annotate_restrict_buffers({1}, {2}) "
          "they may be one and the same tensor, but still not overlap in part.",
          signature_.name(), signature_.parameters()[written].name, signature_.parameters()[other].name);
    }
  }
}

void UserKernel::compile(c10::Device place) const { variants_.compile(device_for(place), variants_.usual_facts()); }

std::vector<Binary> UserKernel::binaries(const Target& target) const {
  const Program lowered = lower(variants_.specialize(variants_.usual_facts()), target);
  std::vector<Binary> binaries;
  for (const Kernel& kernel : lowered.kernels) binaries.push_back(generate_code(kernel, target, {.listings = true}));
  return binaries;
}

}  // namespace tile
