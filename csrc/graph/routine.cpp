#include "graph/routine.h"

#include <algorithm>

#include "ir/text.h"
#include "kernels/nest_hosting.h"

namespace tile::graph {
namespace {

class NestRoutine final : public Routine {
 public:
  NestRoutine(std::string name, std::vector<TracedNest> nests) : name_(std::move(name)), nests_(std::move(nests)) {}

 private:
  // By nest. Absent for one that has nothing to store.
  using Variants = std::vector<std::optional<NestVariant>>;

  struct Compiled {
    const Device* device;
    Variants variants;
    const Executable* executable;
  };

  Program build(const Variants& variants, const Target& target) const {
    if (nests_.size() == 1) return build_nest(name_, nests_[0].nest, variants[0].value(), target);
    Program program;
    std::vector<Kernel> kernels;
    for (size_t i = 0; i < nests_.size(); ++i) {
      const std::optional<NestVariant>& variant = variants[i];
      if (!variant) continue;
      Program own = build_nest(name_, nests_[i].nest, *variant, target);
      append_arguments(program, own);
      kernels.push_back(std::move(own.kernels.at(0)));
    }
    program.kernels.push_back(side_by_side(name_, std::move(kernels)));
    return program;
  }

  BoundRoutine bind_afresh(const Situation& situation, SituationReader& reader) const override {
    Device& device = *situation.device;
    BoundRoutine bound;
    Variants variants;
    Shape scalars;
    size_t address = 0;
    for (const TracedNest& traced : nests_) {
      Shape parameters;
      const std::optional<NestChoice> choice =
          choose_nest(traced.nest, reader.next_nest(traced, parameters), device.target());
      variants.push_back(choice ? std::optional(choice->variant) : std::nullopt);
      if (choice) scalars.append_range(choice->scalars);
      for (size_t i = 0; choice && i < traced.addresses.size(); ++i) bound.tensors.push_back({address + i});
      address += traced.addresses.size();
    }
    if (bound.tensors.empty()) return {};
    const auto fits = [&](const Compiled& each) { return each.device == &device && each.variants == variants; };
    auto compiled = std::ranges::find_if(compiled_, fits);
    if (compiled == compiled_.end()) {
      compiled = compiled_.insert(compiled, {&device, variants, &device.compile(build(variants, device.target()))});
    }
    bound.launch = compiled->executable->bind(scalars);
    return bound;
  }

  std::string name_;
  std::vector<TracedNest> nests_;
  mutable std::vector<Compiled> compiled_;
};

}  // namespace

std::shared_ptr<const BoundRoutine> Routine::bind(const Graph& graph, const Situation& situation) const {
  const std::scoped_lock lock(mutex_);
  Situation rest = situation;
  rest.symbols.clear();
  const auto has_changed = [&](const auto& size) {
    return graph.evaluate(size.first, situation.symbols) != size.second;
  };
  if (last_situation_ != rest || std::ranges::any_of(last_sizes_, has_changed)) {
    SituationReader reader(graph, situation);
    last_bound_ = std::make_shared<const BoundRoutine>(bind_afresh(situation, reader));
    last_situation_ = std::move(rest);
    last_sizes_ = reader.sizes_read();
  }
  return last_bound_;
}

void KernelCall::add(const Strided& tensor) {
  addresses.push_back({tensor.storage, tensor.offset});
  signature += format("\n{}", name_of(tensor.scalar));
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    signature += format(" {}:{}", print(tensor.sizes[dim].expr()), print(tensor.strides[dim].expr()));
  }
}

void KernelCall::add(const TracedNest& traced) {
  addresses.append_range(traced.addresses);
  std::ranges::copy(values_in(traced.parameters), std::back_inserter(numbers));
  signature += "\nnest " + traced.signature;
}

int64_t SituationReader::evaluate(const Expr& size) {
  const int64_t value = graph_.evaluate(size, situation_.symbols);
  if (size->op != Op::Constant) sizes_read_.emplace_back(size, value);
  return value;
}

Shape SituationReader::strides(const Strided& tensor) {
  Shape strides;
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    strides.push_back(value(tensor.sizes[dim]) == 1 ? 0 : value(tensor.strides[dim]));
  }
  return strides;
}

NestProblem SituationReader::next_nest(const TracedNest& traced, Shape& scalars) {
  NestProblem problem;
  while (problem.alignments.size() < traced.addresses.size()) problem.alignments.push_back(next_alignment());
  for (const Argument& parameter : traced.parameters) {
    const auto* size = parameter.as<Expr>();
    problem.parameters.push_back(size != nullptr ? evaluate(*size) : situation_.numbers[numbers_++]);
  }
  scalars.append_range(problem.parameters);
  return problem;
}

BoundRoutine with_tensors_in_order(std::unique_ptr<Launch> launch, size_t count) {
  BoundRoutine bound = {std::move(launch)};
  for (size_t address = 0; address < count; ++address) bound.tensors.push_back({address});
  return bound;
}

KernelCall nest_call(const std::string& name, std::vector<TracedNest> nests) {
  KernelCall call = {.name = name, .signature = name};
  for (const TracedNest& traced : nests) call.add(traced);
  call.routine = std::make_shared<NestRoutine>(name, std::move(nests));
  return call;
}

}  // namespace tile::graph
