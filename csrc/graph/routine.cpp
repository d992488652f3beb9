#include "graph/routine.h"

#include <algorithm>

#include "graph/element.h"
#include "ir/text.h"
#include "kernels/arguments.h"
#include "kernels/gemm_operands.h"
#include "kernels/nest_body.h"

namespace tile::graph {
namespace {

int64_t value_of(const Graph& graph, const Situation& situation, const Size& size) {
  return graph.evaluate(size.expr(), situation.symbols);
}

// Zero along a dimension of size 1.
Shape strides_of(const Graph& graph, const Situation& situation, const Strided& tensor) {
  Shape strides;
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    strides.push_back(
        value_of(graph, situation, tensor.sizes[dim]) == 1 ? 0 : value_of(graph, situation, tensor.strides[dim]));
  }
  return strides;
}

std::string describe(const Strided& tensor) {
  std::string text(name_of(tensor.scalar));
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    text += format(" {}:{}", print(tensor.sizes[dim].expr()), print(tensor.strides[dim].expr()));
  }
  return text + "\n";
}

BoundRoutine with_tensors_in_order(std::unique_ptr<Launch> launch, size_t count) {
  BoundRoutine bound = {std::move(launch)};
  for (size_t address = 0; address < count; ++address) bound.tensors.push_back({address});
  return bound;
}

// `first` is where the nest's addresses start among the step's.
NestProblem problem_of(const TracedNest& traced, const Graph& graph, const Situation& situation, size_t first) {
  NestProblem problem = {
      .alignments = {situation.alignments.begin() + static_cast<int>(first), situation.alignments.end()}};
  auto number = situation.numbers.begin();
  for (const Argument& parameter : traced.parameters) {
    const auto* size = parameter.as<Expr>();
    problem.parameters.push_back(size != nullptr ? graph.evaluate(*size, situation.symbols) : *number++);
  }
  return problem;
}

class NestRoutine final : public Routine {
 public:
  NestRoutine(std::string name, TracedNest traced) : name_(std::move(name)), traced_(std::move(traced)) {}

 private:
  struct Compiled {
    const Device* device;
    NestVariant variant;
    const Executable* executable;
  };

  BoundRoutine bind_afresh(const Graph& graph, const Situation& situation) const override {
    Device& device = *situation.device;
    const std::optional<NestChoice> choice =
        choose_nest(traced_.nest, problem_of(traced_, graph, situation, 0), device.target());
    if (!choice) return {};
    const auto fits = [&](const Compiled& each) { return each.device == &device && each.variant == choice->variant; };
    auto compiled = std::ranges::find_if(compiled_, fits);
    if (compiled == compiled_.end()) {
      const Executable& executable = device.compile(build_nest(name_, traced_.nest, choice->variant, device.target()));
      compiled = compiled_.insert(compiled, {&device, choice->variant, &executable});
    }
    return with_tensors_in_order(compiled->executable->bind(choice->scalars), traced_.addresses.size());
  }

  std::string name_;
  TracedNest traced_;
  mutable std::vector<Compiled> compiled_;
};

// Its addresses are those of a, b, the epilogue's first result and any bias, and then the epilogue's.
class ProductRoutine final : public Routine {
 public:
  ProductRoutine(std::string name, std::vector<Strided> operands, Activation activation, TracedNest epilogue)
      : name_(std::move(name)),
        operands_(std::move(operands)),
        activation_(activation),
        epilogue_(std::move(epilogue)) {}

 private:
  GemmProblem describe(const Graph& graph, const Situation& situation) const {
    const auto size = [&](int operand, int dim) { return value_of(graph, situation, operands_[operand].sizes[dim]); };
    const auto matrices = [&](int operand) {
      const Shape strides = strides_of(graph, situation, operands_[operand]);
      return Matrices{operands_[operand].scalar, strides[0], strides[1], strides[2], situation.alignments[operand]};
    };
    GemmProblem problem = {size(2, 0), size(2, 1), size(2, 2), size(0, 2), matrices(0), matrices(1), matrices(2)};
    if (operands_.size() > 3) problem.bias = matrices(3);
    problem.activation = activation_;
    settle_unused_strides(problem);
    return problem;
  }

  // Whether all that it does is store the product as it is.
  bool is_plain() const {
    return epilogue_.nest.terms.size() == 2 && epilogue_.nest.terms[1].value->op == Op::Variable;
  }

  BoundRoutine bind_afresh(const Graph& graph, const Situation& situation) const override {
    const GemmProblem problem = describe(graph, situation);
    if (problem.batch == 0 || problem.m == 0 || problem.n == 0) return {};
    const Target& target = situation.device->target();
    const GemmConfig config = situation.choose_gemm(problem, target);
    const GemmProgram gemm =
        is_plain() ? build_gemm(problem, config, target) : fused(problem, config, graph, situation);
    return with_tensors_in_order(situation.device->compile(gemm.program).bind(gemm.scalars),
                                 gemm.program.tensors.size());
  }

  GemmProgram fused(const GemmProblem& problem, const GemmConfig& config, const Graph& graph,
                    const Situation& situation) const {
    const Nest& nest = epilogue_.nest;
    const Target& target = situation.device->target();
    const NestProblem values = problem_of(epilogue_, graph, situation, operands_.size());
    Program added;
    const NestBody body(nest, find_facts(nest, values, target), target, added);
    const auto finish = [&](Builder& k, const Exprs& at, const Expr& result) {
      Exprs position(nest.axes.size(), zero(body.index_type()));
      Expr inside = true;
      for (int part = 0; part < 3; ++part) {
        std::vector<int> axes;
        for (int axis = 0; axis < std::ssize(nest.axes); ++axis) {
          if (nest.axes[axis].part == part) axes.push_back(axis);
        }
        body.locate(cast(body.index_type(), at[part]), axes, position);
        // No tensor has a dimension for a part of size 1, so none would drop what overhangs it.
        if (axes.empty() && part != 0) inside = inside && at[part] < 1;
      }
      k.when(inside, [&] {
        NestBody::Point point(body, k, position, true);
        for (int term = 0; term < std::ssize(nest.terms); ++term) {
          if (nest.terms[term].kind == Nest::Kind::Given)
            point.give(term, k.let("product", convert(problem.c.scalar, result)));
        }
        point.store_all();
      });
    };
    GemmProgram gemm = build_gemm(problem, config, target, finish);
    gemm.program.kernels.back().name = name_;
    gemm.program.scalars.insert(gemm.program.scalars.end(), added.scalars.begin(), added.scalars.end());
    gemm.program.tensors.insert(gemm.program.tensors.end(), added.tensors.begin(), added.tensors.end());
    gemm.scalars.insert(gemm.scalars.end(), values.parameters.begin(), values.parameters.end());
    return gemm;
  }

  std::string name_;
  std::vector<Strided> operands_;
  Activation activation_;
  TracedNest epilogue_;
};

class AttentionRoutine final : public Routine {
 public:
  using Operands = std::vector<std::pair<AttentionProblem::Role, Strided>>;

  AttentionRoutine(Operands operands, const AttentionOptions& options)
      : operands_(std::move(operands)), options_(options) {}

 private:
  size_t place_of(AttentionProblem::Role role) const {
    return std::ranges::find(operands_, role, &Operands::value_type::first) - operands_.begin();
  }

  BoundRoutine bind_afresh(const Graph& graph, const Situation& situation) const override {
    using enum AttentionProblem::Role;
    const auto size = [&](AttentionProblem::Role role, int dim) {
      return value_of(graph, situation, operands_[place_of(role)].second.sizes[dim]);
    };
    AttentionProblem problem = {.sizes = {.scalar = operands_[place_of(kQ)].second.scalar,
                                          .batch = size(kQ, 0),
                                          .heads = size(kQ, 1),
                                          .key_heads = size(kK, 1),
                                          .queries = size(kQ, 2),
                                          .keys = size(kK, 2),
                                          .all_queries = size(kQ, 0) * size(kQ, 2),
                                          .width = size(kQ, 3),
                                          .value_width = size(kV, 3)},
                                .all_keys = size(kK, 2),
                                .options = options_,
                                .deterministic = graph.deterministic};
    for (size_t i = 0; i < operands_.size(); ++i) {
      const auto& [role, tensor] = operands_[i];
      AttentionOperand& operand =
          problem.operands[role].emplace(AttentionOperand{tensor.scalar, {}, situation.alignments[i]});
      std::ranges::copy(strides_of(graph, situation, tensor), operand.strides.begin());
    }
    const AttentionProgram built = build_attention(problem, situation.device->target());
    BoundRoutine bound = {situation.device->compile(built.program).bind(built.scalars)};
    for (const auto& [role, offset] : built.tensors) bound.tensors.push_back({place_of(role), offset});
    return bound;
  }

  Operands operands_;
  AttentionOptions options_;
};

}  // namespace

std::shared_ptr<const BoundRoutine> Routine::bind(const Graph& graph, const Situation& situation) const {
  const std::scoped_lock lock(mutex_);
  if (last_situation_ != situation) {
    last_bound_ = std::make_shared<const BoundRoutine>(bind_afresh(graph, situation));
    last_situation_ = situation;
  }
  return last_bound_;
}

KernelCall nest_call(const std::string& name, TracedNest traced) {
  KernelCall call = {.name = name,
                     .signature = name + traced.signature,
                     .addresses = traced.addresses,
                     .numbers = values_in(traced.parameters)};
  call.routine = std::make_shared<NestRoutine>(name, std::move(traced));
  return call;
}

KernelCall product_call(const std::string& name, const Lowered& lowered, ValueId product, TracedNest epilogue) {
  const Product& work = lowered[product].product;
  KernelCall call = {.name = name,
                     .signature = format("{} {} {}", name, static_cast<int>(work.activation), epilogue.signature),
                     .numbers = values_in(epilogue.parameters)};
  ValueIds ids = {work.a, work.b, product};
  if (work.bias) ids.push_back(*work.bias);
  std::vector<Strided> operands;
  for (const ValueId id : ids) {
    const Strided& tensor = operands.emplace_back(lowered.layout(id));
    call.signature += describe(tensor);
    call.addresses.push_back({tensor.storage, tensor.offset});
  }
  call.addresses[2] =
      epilogue.addresses[std::ranges::find(epilogue.nest.terms, Nest::Kind::Store, &Nest::Term::kind)->tensor];
  call.addresses.insert(call.addresses.end(), epilogue.addresses.begin(), epilogue.addresses.end());
  call.routine = std::make_shared<ProductRoutine>(name, std::move(operands), work.activation, std::move(epilogue));
  return call;
}

KernelCall attention_call(const Lowered& lowered, const Attention& attention) {
  const AttentionOptions& options = attention.options;
  KernelCall call = {.name = "attention",
                     .signature = format("{} {} {} {} {} {}", options.scale, options.softcap, options.dropout,
                                         options.before, options.after, options.bottom_right),
                     .needs_alignment = true};
  AttentionRoutine::Operands operands;
  for (const auto& [role, id] : attention.operands) {
    const Strided& tensor = operands.emplace_back(role, lowered.layout(id)).second;
    if (role == AttentionProblem::kGradQ) call.name = "attention_backward";
    call.signature += format("{} {}", static_cast<int>(role), describe(tensor));
    call.addresses.push_back({tensor.storage, tensor.offset});
  }
  call.routine = std::make_shared<AttentionRoutine>(std::move(operands), options);
  return call;
}

}  // namespace tile::graph
