#include "passes/aliases.h"

#include <algorithm>
#include <bit>

#include "passes/memory_access.h"
#include "passes/parallel_loops.h"

namespace tile {
namespace {

Scalar bits_type(Scalar scalar) {
  constexpr auto kByLogSize = std::to_array({Scalar::U8, Scalar::U16, Scalar::U32, Scalar::U64});
  return kByLogSize.at(std::countr_zero(static_cast<unsigned>(byte_size(scalar))));
}

Expr bits_of(const Expr& value) { return bitcast(bits_type(value->type.scalar), value); }

// The `scalar` that starts at a byte of a value no narrower than it.
Expr part_of(const Expr& value, const Expr& byte, Scalar scalar) {
  if (byte_size(scalar) == value->type.bytes()) return bitcast(scalar, value);
  const Expr bits = bits_of(value);
  return bitcast(scalar, cast(bits_type(scalar), apply(Op::ShiftRight, {bits, cast(bits->type.scalar, byte * 8)})));
}

// Where an element of an alias lies in its storage.
class Place {
 public:
  Place(const Buffer& alias, const Exprs& indices, Buffer storage)
      : storage_(std::move(storage)),
        size_(byte_size(storage_->scalar)),
        parts_(std::max(byte_size(alias->scalar) / size_, 1)) {
    const Scalar index = storage_->scope == Scope::Global ? Scalar::I64 : Scalar::I32;
    first_byte_ = zero(index);
    for (int dim = 0; dim < alias->rank(); ++dim)
      first_byte_ = first_byte_ * alias->shape[dim] + cast(index, indices[dim]);
    first_byte_ = first_byte_ * byte_size(alias->scalar);
  }

  // How many elements of the storage it takes, and the indices of each.
  int parts() const { return parts_; }
  Exprs indices(int part) const {
    Exprs result(storage_->rank());
    Expr rest = first_byte_ / size_ + part;
    for (int dim = storage_->rank(); dim-- > 0; rest = rest / storage_->shape[dim]) {
      result[dim] = dim == 0 ? rest : rest % storage_->shape[dim];
    }
    return result;
  }

  Expr read(Scalar scalar, const Expr& mask) const {
    if (parts_ == 1) return part_of(load(storage_, indices(0), mask), first_byte_ % size_, scalar);
    Expr bits = zero(bits_type(scalar));
    for (int part = 0; part < parts_; ++part) {
      const Expr piece = cast(bits->type.scalar, bits_of(load(storage_, indices(part), mask)));
      bits = bits || apply(Op::ShiftLeft, {piece, 8 * size_ * part});
    }
    return bitcast(scalar, bits);
  }

 private:
  Buffer storage_;
  int size_;
  int parts_;
  Expr first_byte_;
};

bool is_local(const Region& region) { return region.buffer->scope == Scope::Local; }

// A copy as accesses to elements. Both regions are local, or neither is.
void copy_elements(Builder& b, const Region& from, const Region& to, Location where) {
  if (!is_local(to)) return b.append(copy_loop({from, to}, where));
  const Shape extents = to.spanned_extents();
  b.loop(0, element_count(extents), 1, [&](const Expr& i) {
    const Exprs at = Layout::row_major(extents).coordinates(Axis::Offset, i);
    b.store(to.buffer, to.indices(at), load(from.buffer, from.indices(at)));
  });
}

void stage_operands(Stmt& stmt, Block& out, const BufferMap& storage) {
  const auto is_alias = [&](const Region& region) { return storage.contains(region.buffer); };
  Builder before(stmt.where);
  Builder after(stmt.where);
  const auto staged = [&](const Region& region, bool is_read, bool is_written) {
    if (!is_alias(region)) return region;
    BufferNode node = *shared_buffer(region.buffer->name, region.buffer->scalar, region.extents);
    if (region.buffer->scope != Scope::Global) node.scope = region.buffer->scope;
    Region copy = make_buffer(std::move(node));
    if (is_read) copy_elements(before, region, copy, stmt.where);
    if (is_written) copy_elements(after, copy, region, stmt.where);
    return copy;
  };
  if (auto* copy = stmt.as<Copy>(); copy != nullptr && (is_alias(copy->source) || is_alias(copy->destination))) {
    if (copy->mode != CopyMode::Blocking) fail_at(stmt.where, "copy: only a blocking copy can use a view");
    if (is_local(copy->source) || is_local(copy->destination)) {
      *copy = {staged(copy->source, true, false), staged(copy->destination, false, true)};
    } else {
      stmt = copy_loop(*copy, stmt.where);
    }
  } else if (auto* gemm = stmt.as<Gemm>()) {
    if (gemm->async && (is_alias(gemm->a) || is_alias(gemm->b) || is_alias(gemm->c))) {
      fail_at(stmt.where,
              "gemm: an asynchronous product cannot use a view, or a fragment that scalar statements write");
    }
    gemm->a = staged(gemm->a, true, false);
    gemm->b = staged(gemm->b, true, false);
    gemm->c = staged(gemm->c, !is_constant(gemm->accumulate, 0), true).buffer;
  } else if (auto* reduce = stmt.as<Reduce>()) {
    reduce->source = staged(reduce->source, true, false).buffer;
    reduce->destination = staged(reduce->destination, reduce->accumulate, true).buffer;
  } else if (const auto* wait = stmt.as<GemmWait>(); wait != nullptr && storage.contains(wait->accumulator)) {
    return;
  }
  before.append(std::move(stmt));
  before.append(after.finish());
  std::ranges::move(before.finish(), std::back_inserter(out));
}

Expr redirected_load(const Expr& node, const Buffer& storage, Location where) {
  const Buffer& alias = node->buffer;
  if (node->op != Op::Load || node->type.lanes != 1)
    fail_at(where, "{} is a view, so it has no address or vectors", alias->name);
  const Exprs indices(node->args.begin() + 1, node->args.end());
  const Expr inside = in_bounds(alias, indices);
  const Expr value = Place(alias, indices, storage).read(alias->scalar, node->args[0] && inside);
  return alias->outside.defined() ? select(node->args[0] && !inside, alias->outside, value) : value;
}

Block redirected_store(Store store, const Buffer& storage, Location where) {
  const Buffer alias = store.buffer;
  if (store.value->type.lanes != 1) fail_at(where, "{} is a view, so it has no address or vectors", alias->name);
  if (store.atomic && alias->scalar != storage->scalar) {
    fail_at(where, "atomic: {} is stored as {}, so it has no atomics of {}", alias->name, name_of(storage->scalar),
            name_of(alias->scalar));
  }
  Builder b(where);
  // The first part to be stored may change what these read.
  if (byte_size(alias->scalar) > byte_size(storage->scalar)) {
    for (Expr& index : store.indices) index = index->is_data ? b.let("index", index) : index;
    store.value = b.let("value", store.value);
    store.mask = b.let("mask", store.mask);
  }
  const Place place(alias, store.indices, storage);
  for (int part = 0; part < place.parts(); ++part) {
    b.append(
        {Store{storage, place.indices(part), part_of(store.value, part * byte_size(storage->scalar), storage->scalar),
               store.mask && in_bounds(alias, store.indices), false, store.atomic},
         where});
  }
  return b.finish();
}

}  // namespace

void redirect_aliases(Block& body, const BufferMap& storage) {
  if (storage.empty()) return;
  rewrite(body, [&](Stmt& stmt, Block& out) { stage_operands(stmt, out, storage); });
  rewrite(body, [&](Stmt& stmt, Block& out) {
    for_each_expr(stmt, [&](Expr& expr) {
      expr = transform(expr, [&](const Expr& node) {
        return storage.contains(node->buffer) ? redirected_load(node, storage.at(node->buffer), stmt.where) : node;
      });
    });
    if (const auto* store = stmt.as<Store>(); store != nullptr && storage.contains(store->buffer)) {
      std::ranges::move(redirected_store(*store, storage.at(store->buffer), stmt.where), std::back_inserter(out));
    } else {
      out.push_back(std::move(stmt));
    }
  });
}

}  // namespace tile
