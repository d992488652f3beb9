#include "passes/parallel_loops.h"

#include <algorithm>
#include <tuple>

#include "passes/memory_access.h"

namespace tile {
namespace {

// How well memory likes threads and vectors to run along one dimension of a loop.
struct Affinity {
  int coalesced = 0;  // global accesses that become contiguous; a store counts double
  int64_t global_width = 1;
  int64_t shared_width = 1;

  auto rank() const { return std::tie(coalesced, global_width, shared_width); }
  int64_t run() const { return coalesced > 0 ? global_width : shared_width; }
};

Affinity affinity(const Parallel& loop, const std::vector<Access>& touched, int dim, const Target& target) {
  Affinity result;
  const Expr& variable = loop.variables[dim];
  for (const Access& access : touched) {
    const Buffer& buffer = access.buffer;
    const bool global = buffer->scope == Scope::Global;
    if ((!global && buffer->scope != Scope::Shared) || access.indices.empty()) continue;
    const Expr offset = element_offset(buffer, access.indices);
    const int64_t width =
        vector_width(buffer, offset, in_bounds(buffer, access.indices), variable, loop.extents[dim], target);
    int64_t& widest = global ? result.global_width : result.shared_width;
    widest = std::max(widest, width);
    if (global && (width > 1 || is_consecutive(offset, variable))) result.coalesced += access.writes ? 2 : 1;
  }
  return result;
}

// Dimension `dim` counts runs of `width`, and a new last dimension counts within them. Nothing unless the digits part
// there.
std::optional<Layout> split_dimension(const Layout& layout, int dim, int64_t width) {
  Shape shape = layout.shape();
  if (shape[dim] % width != 0) return std::nullopt;
  shape[dim] /= width;
  shape.push_back(width);
  std::vector<Digit> digits;
  for (Digit digit : layout.digits()) {
    if (digit.dim == dim && digit.stride < width) {
      const int64_t low = std::min(digit.extent, width / digit.stride);
      if (width % (digit.stride * low) != 0 || digit.extent % low != 0) return std::nullopt;
      digits.push_back({digit.axis, low, layout.rank(), digit.stride});
      digit = {digit.axis, digit.extent / low, dim, width};
    }
    if (digit.dim == dim) digit.stride /= width;
    if (digit.extent > 1) digits.push_back(digit);
  }
  return Layout(shape, digits);
}

}  // namespace

SplitAccess split_sums(const Parallel& loop, Layout layout, Exprs indices) {
  const auto split_off = [&](int dim, const Expr& variable, int64_t extent) {
    if (extent == 1 || indices[dim]->is_data || indices[dim]->type != variable->type || !uses(indices[dim], variable))
      return false;
    const Expr rest = indices[dim] - variable;
    const auto drives_rest = [&](const Expr& other) { return uses(rest, other); };
    if (drives_rest(variable) || !is_multiple(rest, extent) || std::ranges::none_of(loop.variables, drives_rest))
      return false;
    std::optional<Layout> finer = split_dimension(layout, dim, extent);
    if (!finer) return false;
    layout = *std::move(finer);
    indices[dim] = rest / extent;
    indices.push_back(variable);
    return true;
  };
  for (int dim = 0; dim < layout.rank(); ++dim) {
    for (size_t i = 0; i < loop.variables.size();) i = split_off(dim, loop.variables[i], loop.extents[i]) ? 0 : i + 1;
  }
  return {std::move(layout), std::move(indices)};
}

std::vector<int> BoxAccess::inverse(const Parallel& loop) const {
  std::vector<int> result(loop.extents.size(), Digit::kReplica);
  for (size_t index = 0; index < dims.size(); ++index) {
    if (dims[index] != Digit::kReplica) result[dims[index]] = static_cast<int>(index);
  }
  return result;
}

bool BoxAccess::spans(const Parallel& loop) const {
  const std::vector<int> driven = inverse(loop);
  for (size_t dim = 0; dim < driven.size(); ++dim) {
    if (driven[dim] == Digit::kReplica && loop.extents[dim] != 1) return false;
  }
  return true;
}

bool BoxAccess::covers(const Parallel& loop, const Buffer& buffer) const {
  for (size_t index = 0; index < dims.size(); ++index) {
    const int64_t extent = dims[index] == Digit::kReplica ? 1 : loop.extents[dims[index]];
    if (!is_constant(origin[index], 0) || !is_constant(buffer->shape[index], extent)) return false;
  }
  return true;
}

std::optional<BoxAccess> box_access(const Parallel& loop, const Exprs& indices) {
  Exprs changing = loop.variables;
  walk(loop.body, [&](const Stmt& stmt) {
    if (const auto* let = stmt.as<Let>()) changing.push_back(let->variable);
    if (const auto* inner = stmt.as<For>()) changing.push_back(inner->variable);
  });
  BoxAccess box;
  for (const Expr& index : indices) {
    const auto driver = std::ranges::find_if(loop.variables, [&](const Expr& v) { return uses(index, v); });
    const bool fixed = driver == loop.variables.end();
    const int dim = fixed ? Digit::kReplica : static_cast<int>(driver - loop.variables.begin());
    const Expr origin = fixed ? index : index - *driver;
    const bool repeats = !fixed && std::ranges::find(box.dims, dim) != box.dims.end();
    const bool loads = contains(origin, [](const Expr& node) { return node->op == Op::Load; });
    if (repeats || loads || std::ranges::any_of(changing, [&](const Expr& v) { return uses(origin, v); })) {
      return std::nullopt;
    }
    box.dims.push_back(dim);
    box.origin.push_back(origin);
  }
  return box;
}

std::optional<std::vector<int64_t>> fragment_registers(const Parallel& loop, const Layout& loop_layout,
                                                       const Layout& fragment, const Exprs& indices) {
  const SplitAccess split = split_sums(loop, fragment, indices);
  const std::optional<BoxAccess> box = box_access(loop, split.indices);
  if (!box) return std::nullopt;
  Indexing indexing{box->dims, {}};
  for (const Expr& origin : box->origin) {
    const std::optional<int64_t> offset = as_integer(origin);
    if (!offset) return std::nullopt;
    indexing.offsets.push_back(*offset);
  }
  return local_registers(loop_layout, split.layout, indexing);
}

bool is_whole_in_each_thread(const Buffer& fragment) {
  return std::ranges::all_of(fragment->layout->digits(), [](const Digit& digit) {
    return (digit.axis == Axis::Register) == (digit.dim != Digit::kReplica);
  });
}

Layout coalesced_layout(const Parallel& loop, const Team& team, int blocks, const Target& target) {
  const std::vector<Access> touched = accesses(loop.body);
  const int rank = static_cast<int>(loop.extents.size());
  int best_dim = rank - 1;
  Affinity best;
  for (int dim = rank; dim-- > 0;) {
    const Affinity candidate = loop.extents[dim] == 1 ? Affinity() : affinity(loop, touched, dim, target);
    if (candidate.rank() > best.rank()) std::tie(best_dim, best) = std::tie(dim, candidate);
  }
  return spread(loop.extents, order_from(best_dim, rank), best.run(), team.threads, blocks);
}

Stmt copy_loop(const Copy& copy, Location where) {
  const Region& from = copy.source;
  const Region& to = copy.destination;
  Builder b(where);
  b.parallel(to.spanned_extents(), [&](const Exprs& at) {
    const Expr value = cast(to.buffer->scalar, load(from.buffer, from.indices(at)));
    b.append({Store{to.buffer, to.indices(at), value, true, copy.mode == CopyMode::Async}, where});
  });
  return std::move(b.finish().front());
}

Buffer shared_tile(std::string name, Scalar scalar, const Shape& shape, int contiguous_dim) {
  const std::vector<int> order = order_from(contiguous_dim, static_cast<int>(shape.size()));
  return with_layout(shared_buffer(std::move(name), scalar, shape), swizzled_slabs(shape, order, byte_size(scalar)));
}

}  // namespace tile
