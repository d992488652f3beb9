#include "runtime/variants.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "ir/walk.h"

namespace tile {
namespace {

Bounds intersection(const Bounds& a, const Bounds& b) {
  const Bounds both = {std::max(a.min, b.min), std::min(a.max, b.max),
                       std::lcm(a.multiple_of, std::max<int64_t>(b.multiple_of, 1))};
  // Only code that never runs can contradict itself.
  return both.min <= both.max ? both : a;
}

// Replaces variables by ones of which more is known, and passes what follows on to those that the program binds.
class Narrowing {
 public:
  Expr narrow(const Expr& variable, const Bounds& bounds) {
    ExprNode node = *variable.get();
    node.bounds = intersection(node.bounds, bounds);
    return replace(variable, make_node(std::move(node)));
  }

  Expr replace(const Expr& variable, const Expr& value) {
    replaced_.push_back(variable);
    return values_[variable.get()] = value;
  }

  void update(Expr& expr) const {
    expr = transform(expr, [&](const Expr& node) {
      const auto found = values_.find(node.get());
      return found == values_.end() ? node : found->second;
    });
  }

  Buffer updated(const Buffer& buffer, int64_t alignment, const Buffer& base = nullptr) const {
    BufferNode node = *buffer;
    node.base = base;
    node.alignment = alignment;
    for (Expr& extent : node.shape) update(extent);
    for (Expr& stride : node.strides) update(stride);
    return make_buffer(std::move(node));
  }

  // Every bound variable is made anew, because sums are ordered by the age of their variables.
  void update(Block& block) {
    for (Stmt& stmt : block) {
      for_each_expr(stmt, [&](Expr& expr) { update(expr); });
      if (auto* let = stmt.as<Let>()) {
        let->variable = narrow(let->variable, let->value->bounds);
      } else if (auto* loop = stmt.as<For>()) {
        const int64_t multiple = std::gcd(loop->begin->bounds.multiple_of, loop->step->bounds.multiple_of);
        loop->variable = narrow(loop->variable, {.min = loop->begin->bounds.min, .multiple_of = multiple});
      } else if (auto* points = stmt.as<Parallel>()) {
        for (Expr& variable : points->variables) variable = narrow(variable, {});
      }
      for (Block* child : children(stmt)) update(*child);
    }
  }

 private:
  std::unordered_map<const ExprNode*, Expr> values_;
  Exprs replaced_;  // keeps the keys' addresses from being reused
};

// The factor that a length in elements lacks to be a whole number of vectors.
int64_t missing_factor(const Expr& length, Scalar element) {
  const int64_t lanes = Variants::kVectorBytes / byte_size(element);
  return lanes / std::gcd(lanes, length->bounds.multiple_of);
}

}  // namespace

Variants::Variants(Program program) : program_(std::move(program)) {
  for (const Expr& scalar : program_.scalars) {
    Use& use = uses_.emplace_back();
    for (const Buffer& tensor : program_.tensors) {
      for (int dim = 0; dim < tensor->rank(); ++dim) {
        const Expr& stride = tensor->strides[dim];
        const bool last = dim + 1 == tensor->rank();
        const auto note = [&](const Expr& length, bool spaces_rows) {
          if (!uses(length, scalar)) return;
          use.measures = true;
          if (spaces_rows) use.useful_multiple = std::max(use.useful_multiple, missing_factor(length, tensor->scalar));
        };
        note(tensor->shape[dim], last || is_constant(stride, 1));
        note(stride, true);
        use.is_size |= uses(tensor->shape[dim], scalar);
        use.is_last_stride |= last && uses(stride, scalar);
      }
    }
  }
}

Facts Variants::facts_of(std::span<const int64_t> scalars, std::span<const int64_t> alignments) const {
  const auto fact_of = [](const Use& use, int64_t value) {
    if (!use.measures || value <= 0) return SizeFact::None;
    if (value == 1 && !use.is_size) return SizeFact::One;
    return value % use.useful_multiple == 0 ? SizeFact::Aligned : SizeFact::Positive;
  };
  Facts facts;
  for (size_t i = 0; i < scalars.size(); ++i) facts.scalars.push_back(fact_of(uses_[i], scalars[i]));
  for (size_t i = 0; i < alignments.size(); ++i) {
    const int64_t element = byte_size(program_.tensors[i]->scalar);
    facts.alignments.push_back(alignments[i] >= kVectorBytes ? kVectorBytes : std::min(alignments[i], element));
  }
  return facts;
}

Facts Variants::usual_facts() const {
  std::vector<int64_t> scalars;
  for (const Use& use : uses_) scalars.push_back(use.is_last_stride ? 1 : kVectorBytes);
  return facts_of(scalars, std::vector(program_.tensors.size(), kVectorBytes));
}

Program Variants::specialize(const Facts& facts) const {
  Program variant = program_;
  Narrowing narrowing;
  for (size_t i = 0; i < variant.scalars.size(); ++i) {
    Expr& scalar = variant.scalars[i];
    switch (facts.scalars[i]) {
      case SizeFact::None: scalar = narrowing.narrow(scalar, {}); break;
      case SizeFact::Positive: scalar = narrowing.narrow(scalar, {.min = 1}); break;
      case SizeFact::Aligned:
        scalar = narrowing.narrow(scalar, {.min = uses_[i].useful_multiple, .multiple_of = uses_[i].useful_multiple});
        break;
      case SizeFact::One: narrowing.replace(scalar, constant(scalar->type.scalar, 1)); break;
    }
  }
  BufferMap buffers;
  const auto update = [&](Buffer& buffer, int64_t alignment) {
    buffer = buffers.emplace(buffer, narrowing.updated(buffer, alignment)).first->second;
  };
  for (size_t i = 0; i < variant.tensors.size(); ++i) update(variant.tensors[i], facts.alignments[i]);
  for (const auto& [twin, first] : facts.twins) buffers[program_.tensors[twin]] = variant.tensors[first];
  for (Buffer& workspace : variant.workspaces) update(workspace, workspace->alignment);
  for (Kernel& kernel : variant.kernels) {
    for (Expr& extent : kernel.grid) narrowing.update(extent);
    for (const Buffer& view : buffers_in(kernel.body)) {
      if (view->is_absolute()) buffers.try_emplace(view, narrowing.updated(view, view->alignment));
      if (view->scope != Scope::Global || !view->base) continue;
      const Buffer base = buffers.at(view->base);
      buffers.try_emplace(view, narrowing.updated(view, base->alignment, base));
    }
    replace_buffers(kernel.body, buffers);
    narrowing.update(kernel.body);
  }
  return variant;
}

const Executable& Variants::compile(Device& device, const Facts& facts) const {
  const auto make = [&] { return std::make_unique<const Executable*>(&device.compile(specialize(facts))); };
  return *executables_.get({&device, facts}, make);
}

}  // namespace tile
