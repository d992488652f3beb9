// A loop over a part of a fragment, chosen at run time, would need the fragment in shared memory, as no one assignment
// of points to threads suits every part. Over the whole fragment, and skipping the other parts, it needs only
// registers.
#include <algorithm>

#include "passes/parallel_loops.h"
#include "passes/passes.h"

namespace tile {
namespace {

// Beyond this many parts, skipping the others costs more than a trip through shared memory.
constexpr int64_t kMostParts = 8;

// The extents, less the points that a body of the form `if (variable < constant)` does nothing for.
Shape working_extents(const Parallel& loop) {
  Shape extents = loop.extents;
  const auto* guard = loop.body.size() == 1 ? loop.body[0].as<If>() : nullptr;
  if (guard == nullptr || !guard->otherwise.empty() || guard->condition->op != Op::Less) return extents;
  const auto variable = std::ranges::find(loop.variables, guard->condition->args[0].get(), &Expr::get);
  const std::optional<int64_t> limit = as_integer(guard->condition->args[1]);
  if (variable == loop.variables.end() || !limit) return extents;
  int64_t& extent = extents[variable - loop.variables.begin()];
  extent = std::min(extent, *limit);
  return extents;
}

// An access to a fragment, if all such accesses have the same indices and all the fragments one shape.
std::optional<Access> common_access(const Parallel& loop) {
  std::optional<Access> first;
  for (const Access& access : accesses(loop.body)) {
    if (access.buffer->scope != Scope::Fragment) continue;
    if (!first) first = access;
    if (access.buffer->spans_cluster || access.buffer->constant_shape() != first->buffer->constant_shape() ||
        !std::ranges::equal(access.indices, first->indices, same)) {
      return std::nullopt;
    }
  }
  return first;
}

bool is_run_time(const Exprs& origin) {
  return std::ranges::any_of(origin, [](const Expr& start) { return !as_integer(start); });
}

bool is_chosen_part(const Region& region) {
  return region.buffer->scope == Scope::Fragment && is_run_time(region.origin);
}

void align(Parallel& loop, Location where) {
  const std::optional<Access> access = common_access(loop);
  if (loop.layout || !access) return;
  const std::optional<BoxAccess> box = box_access(loop, access->indices);
  if (!box || !box->spans(loop) || box->dims.size() != loop.variables.size() ||
      std::ranges::contains(box->dims, Digit::kReplica) || !is_run_time(box->origin)) {
    return;
  }
  const Shape extents = working_extents(loop);
  Parallel whole{.extents = access->buffer->constant_shape()};
  if (element_count(whole.extents) > kMostParts * element_count(extents)) return;

  Exprs point(loop.variables.size());
  Expr inside = true;
  for (size_t index = 0; index < box->dims.size(); ++index) {
    const Expr& origin = box->origin[index];
    const int dim = box->dims[index];
    // Every point that does anything must have its element.
    if (origin->is_data || origin->type != Scalar::I32 || point[dim].defined() || origin->bounds.min < 0 ||
        origin->bounds.max + extents[dim] > whole.extents[index]) {
      return;
    }
    whole.variables.push_back(variable("p", Scalar::I32, {0, whole.extents[index] - 1}));
    point[dim] = whole.variables.back() - origin;
    inside = inside && point[dim] >= 0 && point[dim] < extents[dim];
  }
  whole.body = {{If{inside, instantiate(loop.body, loop.variables, point)}, where}};
  loop = std::move(whole);
}

}  // namespace

void align_loops(Kernel& kernel, const Target& /*target*/) {
  walk(kernel.body, [](Stmt& stmt) {
    const auto* copy = stmt.as<Copy>();
    if (copy != nullptr && (is_chosen_part(copy->source) || is_chosen_part(copy->destination))) {
      stmt = copy_loop(*copy, stmt.where);
    }
    if (auto* loop = stmt.as<Parallel>()) align(*loop, stmt.where);
  });
}

}  // namespace tile
