#include <algorithm>

#include "ir/checks.h"
#include "ir/syntax.h"
#include "ir/text.h"

namespace tile::checks {
namespace {

std::string_view scope_name(const Buffer& buffer) { return syntax::kScopeNames[static_cast<size_t>(buffer->scope)]; }

void check_region(std::string_view operation, const Region& region, Location where) {
  const BufferNode& buffer = *region.buffer;
  if (std::ssize(region.origin) != buffer.rank() || std::ssize(region.extents) != buffer.rank()) {
    fail_at(where, "{}: {} has {} dimensions, but its region has {}", operation, buffer.name, buffer.rank(),
            std::ssize(region.origin) != buffer.rank() ? region.origin.size() : region.extents.size());
  }
  for (int dim = 0; dim < buffer.rank(); ++dim) {
    const Expr& origin = region.origin[dim];
    const int64_t extent = region.extents[dim];
    if (!is_index(origin->type) || extent < 1) {
      fail_at(where, "{}: a region of {} needs an integer origin and a positive extent, not {} and {}", operation,
              buffer.name, to_string(origin->type), extent);
    }
    if (buffer.scope == Scope::Global) continue;
    const int64_t size = buffer.constant_shape()[dim];
    if (extent > size || origin->bounds.max < 0 || origin->bounds.min > size - extent) {
      fail_at(where, "{}: {} is {}, so {} elements from {} along dimension {} lie outside it", operation, buffer.name,
              shape_text(buffer.constant_shape()), extent, print(origin), dim);
    }
  }
}

void check_fragment(std::string_view operation, const Buffer& buffer, Location where) {
  if (buffer->scope != Scope::Fragment) {
    fail_at(where, "{}: {} must be a fragment, but it is {}", operation, buffer->name, scope_name(buffer));
  }
}

// The last two extents, as they are stored.
Shape matrix_extents(const Region& operand, Location where) {
  check_region("gemm", operand, where);
  const Buffer& buffer = operand.buffer;
  if (buffer->scope != Scope::Shared && (buffer->scope != Scope::Fragment || !operand.is_whole())) {
    fail_at(where, "gemm: {} must be shared or a whole fragment. Copy it to shared memory first", buffer->name);
  }
  const Shape& extents = operand.extents;
  if (extents.size() < 2 || element_count(Shape(extents.begin(), extents.end() - 2)) != 1) {
    fail_at(where, "gemm: the region of {} is {}, but it must span only the last two dimensions", buffer->name,
            shape_text(extents));
  }
  return {extents.end() - 2, extents.end()};
}

std::string operand_text(const Shape& extents, bool is_transposed) {
  return shape_text(extents) + (is_transposed ? " (transposed)" : "");
}

}  // namespace

std::string_view tile_operation_name(const Stmt& stmt) {
  if (stmt.as<Parallel>() != nullptr) return "parallel";
  if (stmt.as<Copy>() != nullptr) return "copy";
  if (stmt.as<Gemm>() != nullptr) return "gemm";
  if (stmt.as<GemmWait>() != nullptr) return "gemm_wait";
  return stmt.as<Reduce>() != nullptr ? "reduce" : "";
}

void tile_operation(const Copy& copy, Location where) {
  check_region("copy", copy.source, where);
  check_region("copy", copy.destination, where);
  const Buffer& source = copy.source.buffer;
  const Buffer& destination = copy.destination.buffer;
  const Shape from = copy.source.spanned_extents();
  const Shape to = copy.destination.spanned_extents();
  if (from != to) {
    fail_at(where, "copy: the region of {} is {} and that of {} is {}. {}", source->name,
            shape_text(copy.source.extents), destination->name, shape_text(copy.destination.extents),
            std::ranges::is_permutation(from, to) ? "A copy does not transpose: use a parallel loop"
                                                  : "They must agree but for extents of 1");
  }

  const bool loads = source->scope == Scope::Global && destination->scope == Scope::Shared;
  const bool stores = source->scope == Scope::Shared && destination->scope == Scope::Global;
  if (copy.mode != CopyMode::Blocking && !loads && (copy.mode != CopyMode::Bulk || !stores)) {
    fail_at(where, "copy: {} is {} and {} is {}, but {}", source->name, scope_name(source), destination->name,
            scope_name(destination),
            copy.mode == CopyMode::Async ? "an asynchronous copy goes from global to shared memory"
                                         : "a bulk copy goes between global and shared memory");
  }
  if (copy.mode == CopyMode::Bulk && !copy.announced && source->scalar != destination->scalar) {
    fail_at(where, "copy: a bulk copy cannot convert {} to {}", name_of(source->scalar), name_of(destination->scalar));
  }
  if (copy.announced && (!loads || !copy.mbarrier.defined() || copy.multicast)) {
    fail_at(where, "copy: an announced copy loads one block's shared memory, and has an mbarrier");
  }
  if (!copy.announced && (copy.mbarrier.defined() || copy.multicast) && (copy.mode != CopyMode::Bulk || !loads)) {
    fail_at(where, "copy: only a bulk load has an mbarrier or is multicast");
  }
  if (copy.mbarrier.defined() && copy.mbarrier->type != Scalar::I32) {
    fail_at(where, "copy: the mbarrier must be a shared address, not {}", to_string(copy.mbarrier->type));
  }
}

void tile_operation(const Gemm& gemm, Location where) {
  const Shape a = matrix_extents(gemm.a, where);
  const Shape b = matrix_extents(gemm.b, where);
  check_fragment("gemm", gemm.c, where);
  const std::string& a_name = gemm.a.buffer->name;
  const std::string& b_name = gemm.b.buffer->name;
  const int64_t m = a[gemm.transpose_a ? 1 : 0];
  const int64_t a_inner = a[gemm.transpose_a ? 0 : 1];
  const int64_t b_inner = b[gemm.transpose_b ? 1 : 0];
  const int64_t n = b[gemm.transpose_b ? 0 : 1];
  const Shape c = gemm.c->constant_shape();
  const std::string operands = format("{} is {} and {} is {}", a_name, operand_text(a, gemm.transpose_a), b_name,
                                      operand_text(b, gemm.transpose_b));
  if (a_inner != b_inner) {
    std::string hint;
    if (a_inner == n && c == Shape{m, b_inner}) hint = format(". Did you mean transpose_b = {}?", !gemm.transpose_b);
    if (m == b_inner && c == Shape{a_inner, n}) hint = format(". Did you mean transpose_a = {}?", !gemm.transpose_a);
    fail_at(where, "gemm: {}, so the inner extents differ{}", operands, hint);
  }
  if (c != Shape{m, n}) {
    fail_at(where, "gemm: {}, so {} must be {}x{}, not {}", operands, gemm.c->name, m, n, shape_text(c));
  }

  const Scalar operand = gemm.a.buffer->scalar;
  if (operand != gemm.b.buffer->scalar) {
    fail_at(where, "gemm: {} is {} and {} is {}. Copy one to a buffer of the other's type", a_name, name_of(operand),
            b_name, name_of(gemm.b.buffer->scalar));
  }
  const Scalar sum = gemm.c->scalar;
  if (operand == Scalar::Bool || sum == Scalar::Bool || is_float(operand) != is_float(sum)) {
    fail_at(where, "gemm: products of {} cannot be summed in {}, which is {}", name_of(operand), gemm.c->name,
            name_of(sum));
  }
  if (gemm.c == gemm.a.buffer || gemm.c == gemm.b.buffer) {
    fail_at(where, "gemm: {} is both an operand and the result. Use a second fragment", gemm.c->name);
  }
  if (gemm.accumulate->type != Scalar::Bool) {
    fail_at(where, "gemm: accumulate must be a bool, not {}", to_string(gemm.accumulate->type));
  }
}

void tile_operation(const GemmWait& wait, Location where) {
  if (wait.accumulator) check_fragment("gemm_wait", wait.accumulator, where);
  if (wait.pending < 0) fail_at(where, "gemm_wait: {} products cannot be pending", wait.pending);
}

void tile_operation(const Reduce& reduce, Location where) {
  const BufferNode& source = *reduce.source;
  const BufferNode& destination = *reduce.destination;
  check_fragment("reduce", reduce.source, where);
  check_fragment("reduce", reduce.destination, where);
  if (reduce.dim < 0 || reduce.dim >= source.rank()) {
    fail_at(where, "reduce: {} is {}, so it has no dimension {}", source.name, shape_text(source.constant_shape()),
            reduce.dim);
  }
  Shape kept = source.constant_shape();
  kept.erase(kept.begin() + reduce.dim);
  // A single result may be a fragment of one element.
  if (kept.empty() && destination.rank() != 0) kept = {1};
  if (destination.constant_shape() != kept) {
    fail_at(where, "reduce: {} is {}, so without dimension {} {} must be {}, not {}", source.name,
            shape_text(source.constant_shape()), reduce.dim, destination.name, shape_text(kept),
            shape_text(destination.constant_shape()));
  }
  if (source.scalar != destination.scalar) {
    fail_at(where, "reduce: {} is {} and {} is {}. Copy {} to a fragment of {} first", source.name,
            name_of(source.scalar), destination.name, name_of(destination.scalar), source.name,
            name_of(destination.scalar));
  }
  const Op op = reduce.combine;
  const bool is_arithmetic = op == Op::Add || op == Op::Mul || op == Op::Min || op == Op::Max;
  const bool is_bitwise = op == Op::And || op == Op::Or || op == Op::Xor;
  if (is_arithmetic ? source.scalar == Scalar::Bool : !is_bitwise || is_float(source.scalar)) {
    fail_at(where,
            "reduce: {} cannot combine {}. Numbers take add, mul, min and max; integers and bool take and, or "
            "and xor",
            name_of(op), name_of(source.scalar));
  }
  if (reduce.scratch && reduce.scratch->scope != Scope::Shared) {
    fail_at(where, "reduce: the scratch buffer {} must be shared", reduce.scratch->name);
  }
}

}  // namespace tile::checks
