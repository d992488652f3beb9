#include "passes/serial_storage.h"

#include <algorithm>

#include "passes/memory_access.h"
#include "passes/micro_kernel.h"
#include "passes/serial_loops.h"

namespace tile::serial {
namespace {

constexpr int64_t kCacheLine = 64;

// Each matrix of the last two dimensions is cut across `dim` into panels of `width`, stored one after another.
Layout panels(const Buffer& buffer, int dim, int64_t width) {
  const Shape shape = buffer->constant_shape();
  const int last = buffer->rank() - 1;
  const int other = dim == last ? last - 1 : last;
  std::vector<Digit> digits = {{Axis::Offset, width, dim, 1},
                               {Axis::Offset, shape[other], other, 1},
                               {Axis::Offset, ceil_div(shape[dim], width), dim, width}};
  for (int leading = last - 2; leading >= 0; --leading) digits.push_back({Axis::Offset, shape[leading], leading, 1});
  return {shape, digits};
}

}  // namespace

Storage::Storage(const Block& body, const Target& target) {
  std::vector<const Gemm*> products;
  std::vector<const Copy*> loads;
  walk(body, [&](const Stmt& stmt) {
    if (const auto* gemm = stmt.as<Gemm>()) products.push_back(gemm);
    const auto* copy = stmt.as<Copy>();
    if (copy != nullptr && copy->source.buffer->scope == Scope::Global) loads.push_back(copy);
  });

  // A buffer keeps its first place, so those that are read as vectors choose first.
  for (const Gemm* gemm : products) {
    const Buffer& a = gemm->a.buffer;
    const Buffer& b = gemm->b.buffer;
    if (takes_dot_products(*gemm)) {
      const int along_k = a->rank() - (gemm->transpose_a ? 2 : 1);
      place(a, panels(a, along_k, a->constant_shape()[along_k]), true);
      continue;
    }
    const int64_t width = choose_patch(*gemm, target).columns();
    if (b->scope != Scope::Global) place(b, panels(b, b->rank() - (gemm->transpose_b ? 2 : 1), width), true);
    place(gemm->c, panels(gemm->c, 1, width), false);
  }
  // Otherwise any order suits a, so it keeps the one it is loaded in.
  for (const Gemm* gemm : products) {
    const Buffer& a = gemm->a.buffer;
    int dim = a->rank() - 1;
    for (const Copy* copy : loads) {
      const int position = contiguous_dim(copy->source);
      if (copy->destination.buffer != a || position < 0) continue;
      dim = std::max(copy->destination.spanned_dims()[position], a->rank() - 2);
    }
    const int64_t extent = a->constant_shape()[dim];
    const bool follows_k = dim == a->rank() - (gemm->transpose_a ? 2 : 1);
    const Patch patch = choose_patch(*gemm, target);
    place(a, panels(a, dim, follows_k ? extent : std::min(extent, std::max(patch.rows, patch.lanes))), true);
  }
  for (const Buffer& buffer : buffers_in(body)) {
    if (buffer->scope != Scope::Shared && buffer->scope != Scope::Fragment) continue;
    place(buffer, Layout::row_major(buffer->constant_shape()), false);
  }
}

void Storage::place(const Buffer& buffer, Layout layout, bool is_operand) {
  const bool widens = is_operand && is_float(buffer->scalar);
  homes_.try_emplace(buffer, make_buffer({.name = buffer->name,
                                          .scalar = widens ? std::max(buffer->scalar, Scalar::F32) : buffer->scalar,
                                          .scope = Scope::Shared,
                                          .shape = buffer->shape,
                                          .alignment = kCacheLine,
                                          .layout = std::move(layout)}));
}

const Buffer& Storage::home(const Buffer& buffer) const {
  const auto found = homes_.find(buffer);
  return found == homes_.end() ? buffer : found->second;
}

int Storage::contiguous_dim(const Buffer& buffer) const {
  std::vector<int> dims;
  for (int dim = 0; dim < buffer->rank(); ++dim) {
    if (!is_constant(buffer->shape[dim], 1)) dims.push_back(dim);
  }
  return tile::contiguous_dim(home(buffer), dims).value_or(-1);
}

int Storage::contiguous_dim(const Region& region) const {
  const std::vector<int> dims = region.spanned_dims();
  const std::optional<int> dim = tile::contiguous_dim(home(region.buffer), dims);
  return dim ? static_cast<int>(std::ranges::find(dims, *dim) - dims.begin()) : -1;
}

void Storage::redirect(Block& body) const {
  transform(body, [&](const Expr& expr) {
    if (expr->op != Op::Load || !homes_.contains(expr->buffer)) return expr;
    const Exprs indices(expr->args.begin() + 1, expr->args.end());
    return cast(expr->type.scalar, load(home(expr->buffer), indices, expr->args[0], expr->type.lanes));
  });
  walk(body, [&](Stmt& stmt) {
    if (auto* store = stmt.as<Store>()) {
      store->buffer = Buffer(home(store->buffer));
      store->value = cast(store->buffer->scalar, store->value);
    }
  });
}

}  // namespace tile::serial
