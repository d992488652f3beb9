// The steps that run our own kernels.
#include <ATen/core/Tensor.h>

#include <bit>
#include <mutex>

#include "graph/chain_kernel.h"
#include "ops/executor.h"
#include "ops/gemm.h"
#include "ops/launch.h"

namespace tile {
namespace {

using Frame = Executor::Frame;

c10::ScalarType dtype_for(Scalar scalar) {
  for (int code = 0; code < static_cast<int>(c10::ScalarType::NumOptions); ++code) {
    if (scalar_for(static_cast<c10::ScalarType>(code)) == scalar) return static_cast<c10::ScalarType>(code);
  }
  internal_error("every element type of a graph is one of PyTorch's");
}

// Allocates one result of a step, with the strides that eager would give it.
class Result {
 public:
  Result(const graph::Graph& graph, graph::ValueId id)
      : sizes_(graph.type(id).sizes),
        strides_(graph.type(id).strides.value_or(Exprs())),
        dtype_(dtype_for(graph.scalar(id))),
        place_(graph.type(id).device) {}

  c10::Device place() const { return place_; }

  at::Tensor allocate(const Frame& frame) const {
    c10::SmallVector<int64_t, 6> sizes;
    c10::SmallVector<int64_t, 6> strides;
    for (const Expr& size : sizes_) sizes.push_back(frame.evaluate(size));
    for (const Expr& stride : strides_) strides.push_back(frame.evaluate(stride));
    at::Tensor tensor = allocate_tensor(sizes, dtype_, place_);
    if (tensor.strides() != c10::IntArrayRef(strides)) {
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
      ensure(tensor.is_non_overlapping_and_dense(), "a result takes no more memory than a contiguous one");
    }
    return tensor;
  }

 private:
  Exprs sizes_;
  Exprs strides_;
  c10::ScalarType dtype_;
  c10::Device place_;
};

// The same values, plainly in memory.
const at::Tensor& materialized(c10::IValue& value) {
  check_storage("a tensor in the compiled graph", value.toTensor());
  if (is_lazy(value.toTensor())) value = value.toTensor().clone();
  return value.toTensor();
}

class ProductRunner final : public Executor::Runner {
 public:
  ProductRunner(const graph::Graph& graph, const graph::Step& step)
      : product_(std::get<graph::Product>(step.work)), id_(step.results.front()), result_(graph, id_) {}

  void run(Frame& frame) const override {
    at::Tensor out = result_.allocate(frame);
    const auto bias = product_.bias ? std::optional(materialized(frame[*product_.bias])) : std::nullopt;
    gemm_into(out, materialized(frame[product_.a]), materialized(frame[product_.b]), bias, product_.activation);
    frame.define(id_, std::move(out));
  }

 private:
  graph::Product product_;
  graph::ValueId id_;
  Result result_;
};

class ChainRunner final : public Executor::Runner {
 public:
  ChainRunner(const graph::Graph& graph, const graph::Step& step)
      : graph_(graph), step_(step), chain_(std::get<graph::Chain>(step.work)) {
    for (const graph::ValueId id : step.results) results_.emplace_back(graph, id);
  }

  void run(Frame& frame) const override {
    Tensors tensors;
    for (const graph::ValueId id : chain_.tensors) tensors.push_back(&materialized(frame[id]));
    for (size_t i = 0; i < results_.size(); ++i) {
      frame.define(step_.results[i], results_[i].allocate(frame));
      tensors.push_back(&frame[step_.results[i]].toTensor());
    }
    if (tensors.back()->numel() == 0) return;

    Numbers numbers;
    for (const graph::Argument& argument : chain_.host_numbers) {
      const c10::IValue value = frame.read(argument);
      const c10::Scalar number = value.isTensor() ? value.toTensor().item() : value.toScalar();
      numbers.push_back(is_float(graph_.scalar(argument)) ? std::bit_cast<int64_t>(number.toDouble())
                                                          : number.toLong());
    }
    c10::SmallVector<void*, 8> addresses;
    // Unlike data_ptr, this leaves a lazily cloned input shared.
    for (const at::Tensor* tensor : tensors) addresses.push_back(const_cast<void*>(tensor->const_data_ptr()));
    const c10::Device place = results_.front().place();
    run_on(place, *launch_for(device_for(place), tensors, numbers), addresses);
  }

 private:
  using Tensors = c10::SmallVector<const at::Tensor*, 8>;
  using Numbers = c10::SmallVector<int64_t, 64>;

  struct Compiled {
    const Device* device;
    PointwiseVariant variant;
    const Executable* executable;
  };

  // Dynamo guards neither addresses nor what ATen returns, so every call is compared with the last.
  std::shared_ptr<const Launch> launch_for(Device& device, const Tensors& tensors, const Numbers& numbers) const {
    Numbers key = numbers;
    key.push_back(reinterpret_cast<intptr_t>(&device));
    for (const at::Tensor* tensor : tensors) {
      key.append({tensor->dim(), static_cast<int64_t>(tensor->scalar_type()), tensor->get_device(),
                  alignment_of(tensor->const_data_ptr())});
      key.append(tensor->sizes().begin(), tensor->sizes().end());
      key.append(tensor->strides().begin(), tensor->strides().end());
    }
    const std::scoped_lock lock(mutex_);
    if (key != last_key_) {
      PointwiseChoice choice = choose_pointwise(describe(tensors), device.target());
      choice.scalars.insert(choice.scalars.end(), numbers.begin(), numbers.end());
      last_launch_ = executable_for(device, choice.variant).bind(choice.scalars);
      last_key_ = key;
    }
    return last_launch_;
  }

  const Executable& executable_for(Device& device, const PointwiseVariant& variant) const {
    for (const Compiled& compiled : compiled_) {
      if (compiled.device == &device && compiled.variant == variant) return *compiled.executable;
    }
    // The device knows a program by its text, so identical layers share their kernels.
    const Executable& executable = device.compile(graph::build_chain(graph_, step_, variant, device.target()));
    compiled_.push_back({&device, variant, &executable});
    return executable;
  }

  PointwiseProblem describe(const Tensors& tensors) const {
    PointwiseProblem problem{.sizes = tensors.back()->sizes().vec(), .inputs = static_cast<int>(chain_.tensors.size())};
    for (size_t i = 0; i < tensors.size(); ++i) {
      const graph::ValueId id =
          i < chain_.tensors.size() ? chain_.tensors[i] : step_.results[i - chain_.tensors.size()];
      const at::Tensor& tensor = *tensors[i];
      if (scalar_for(tensor.scalar_type()) != graph_.scalar(id) || tensor.device() != results_.front().place()) {
        fail("{} was traced with {} on {}, but got {} on {}. Check the fake kernel of the operator before it.",
             step_.kernel_name(), c10::toString(dtype_for(graph_.scalar(id))), graph_.type(id).device,
             c10::toString(tensor.scalar_type()), tensor.device().str());
      }
      problem.tensors.push_back(
          {graph_.scalar(id), tensor.expand(problem.sizes).strides().vec(), alignment_of(tensor.const_data_ptr())});
    }
    return problem;
  }

  const graph::Graph& graph_;
  const graph::Step& step_;
  const graph::Chain& chain_;
  std::vector<Result> results_;

  mutable std::mutex mutex_;
  mutable std::vector<Compiled> compiled_;
  mutable Numbers last_key_;
  mutable std::shared_ptr<const Launch> last_launch_;
};

}  // namespace

std::unique_ptr<Executor::Runner> make_kernel_runner(const graph::Graph& graph, const graph::Step& step) {
  if (step.as<graph::Product>() != nullptr) return std::make_unique<ProductRunner>(graph, step);
  return std::make_unique<ChainRunner>(graph, step);
}

}  // namespace tile
