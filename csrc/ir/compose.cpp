#include "ir/compose.h"

#include <algorithm>
#include <array>
#include <utility>

namespace tile {
namespace {

// With this many lines to scan, each thread may as well walk along one.
constexpr int64_t kManyLines = 64;

Expr result_of(Builder& b, Opcode opcode, Exprs inputs, Scalar scalar, Location where) {
  std::erase_if(inputs, [](const Expr& input) { return !input.defined(); });
  const Expr output = load(local_buffer("received", scalar), {0});
  b.instruction(opcode, std::move(inputs), {output}, where);
  return b.let("received", output, where);
}

void check_paired(std::string_view operation, const Region& source, const Region& destination, Location where) {
  if (source.spanned_extents() == destination.spanned_extents()) return;
  fail_at(where, "{}: the region of {} is {} and that of {} is {}. They must agree but for extents of 1", operation,
          source.buffer->name, shape_text(source.extents), destination.buffer->name, shape_text(destination.extents));
}

Expr byte(int64_t value) { return constant(Scalar::U8, value); }

// Turns the index of a nibble into that of its byte, and gives its first bit there.
Expr locate_nibble(const Buffer& bytes, Exprs& indices) {
  if ((bytes->scalar != Scalar::I8 && bytes->scalar != Scalar::U8) || indices.empty()) {
    fail("4-bit elements are packed along the last dimension of i8 or u8, which {} does not have", bytes->name);
  }
  const Expr last = std::exchange(indices.back(), indices.back() / 2);
  return cast(Scalar::U8, last % 2 * 4);
}

}  // namespace

void scan(Builder& b, Op combine, const Region& source, int dim, const Region& destination, bool reverse,
          Location where) {
  check_paired("scan", source, destination, where);
  if (dim < 0 || dim >= std::ssize(source.extents)) {
    fail_at(where, "scan: {} is {}, so it has no dimension {}", source.buffer->name, shape_text(source.extents), dim);
  }
  const int64_t length = source.extents[dim];
  if (length == 1) return b.copy(source, destination, where);
  const std::vector<int> spanned = source.spanned_dims();
  const auto along = std::ranges::find(spanned, dim) - spanned.begin();
  const Shape extents = source.spanned_extents();
  const Scalar result = destination.buffer->scalar;
  const Scalar scalar = is_narrow_float(result) ? Scalar::F32 : result;

  Buffer totals = shared_buffer("totals", scalar, extents);
  b.copy(source, totals, where);
  if (element_count(extents) / length >= kManyLines) {
    Shape lines = extents;
    lines[along] = 1;
    const auto walk_line = [&](Exprs at) {
      const Buffer running = local_buffer("running", scalar);
      at[along] = reverse ? length - 1 : 0;
      b.store(running, {0}, load(totals, at), where);
      const auto step = [&](const Expr& i) {
        at[along] = reverse ? length - 1 - i : i;
        b.store(running, {0}, apply(combine, {load(running, {0}), load(totals, at)}), where);
        b.store(totals, at, load(running, {0}), where);
      };
      b.loop(1, length, 1, step, where);
    };
    b.parallel(lines, walk_line, where);
  } else {
    // Each round doubles the number of elements that a total covers.
    Buffer next = shared_buffer("totals", scalar, extents);
    for (int64_t covered = 1; covered < length; covered *= 2, std::swap(totals, next)) {
      const auto extend = [&](const Exprs& at) {
        Exprs other = at;
        other[along] = reverse ? minimum(at[along] + covered, length - 1) : maximum(at[along] - covered, 0);
        const Expr has_other = reverse ? at[along] + covered < length : at[along] >= covered;
        const Expr own = load(totals, at);
        b.store(next, at, select(has_other, apply(combine, {load(totals, other), own}), own), where);
      };
      b.parallel(extents, extend, where);
    }
  }
  b.copy(totals, destination, where);
}

void atomic_copy(Builder& b, Op combine, const Region& source, const Region& destination, MemoryOrder order,
                 Location where) {
  check_paired("atomic", source, destination, where);
  const auto update = [&](const Exprs& at) {
    b.atomic(combine, destination.buffer, destination.indices(at), load(source.buffer, source.indices(at)), order,
             where);
  };
  b.parallel(source.spanned_extents(), update, where);
}

Expr shuffle(Builder& b, ShuffleKind kind, const Expr& value, const Expr& operand, int width, const Expr& lane,
             const Expr& members, Location where) {
  if (!is_power_of_two(width)) fail_at(where, "shuffle: the width must be a power of two, not {}", width);
  const Expr amount = cast(Scalar::I32, operand);
  const Expr first = lane / width * width;
  Expr source = first + amount % width;
  if (kind == ShuffleKind::Up) {
    source = select(lane - amount >= first, lane - amount, lane);
  } else if (kind != ShuffleKind::Index) {
    const Expr wanted = kind == ShuffleKind::Down ? lane + amount : lane ^ amount;
    source = select(wanted < first + width, wanted, lane);
  }
  return result_of(b, Opcode::Shuffle, {value, source, members}, value->type.scalar, where);
}

Expr ballot(Builder& b, const Expr& condition, const Expr& members, Location where) {
  return result_of(b, Opcode::Ballot, {cast(Scalar::Bool, condition), members}, Scalar::U64, where);
}

Expr active_lanes(Builder& b, Location where) { return result_of(b, Opcode::ActiveLanes, {}, Scalar::U64, where); }

Expr decode_nibble(Nibble kind, const Expr& bits) {
  if (kind == Nibble::U4) return apply(Op::And, {bits, 15});
  if (kind == Nibble::I4) return apply(Op::ShiftRight, {cast(Scalar::I8, apply(Op::ShiftLeft, {bits, 4})), 4});
  // At the bottom of an f16's exponent, the fields read as a number 2^14 times too small, denormals included.
  const Expr wide = cast(Scalar::U16, bits);
  const auto field = [&](int mask, int shift) { return apply(Op::ShiftLeft, {apply(Op::And, {wide, mask}), shift}); };
  return cast(Scalar::F32, bitcast(Scalar::F16, field(7, 9) || field(8, 12))) * 0x1p14;
}

Expr encode_nibble(Nibble kind, const Expr& value) {
  if (kind != Nibble::E2M1) return apply(Op::And, {cast(Scalar::U8, cast(Scalar::I32, value)), 15});
  constexpr std::array<double, 7> kMidpoints = {0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5};
  const Expr real = cast(Scalar::F32, value);
  const Expr size = apply(Op::Abs, {real});
  Expr bits = select(bitcast(Scalar::I32, real) < 0 && equal(real, real), byte(8), byte(0));
  for (size_t i = 0; i < kMidpoints.size(); ++i) {
    bits = bits + cast(Scalar::U8, !(i % 2 == 0 ? size <= kMidpoints[i] : size < kMidpoints[i]));
  }
  return bits;
}

Expr load_nibble(Nibble kind, const Buffer& bytes, Exprs indices) {
  const Expr shift = locate_nibble(bytes, indices);
  return decode_nibble(kind, apply(Op::ShiftRight, {cast(Scalar::U8, load(bytes, indices)), shift}));
}

void store_nibble(Builder& b, Nibble kind, const Buffer& bytes, Exprs indices, const Expr& value, Location where) {
  if (bytes->scope == Scope::Fragment) {
    fail_at(where, "{} is a fragment, so its 4-bit elements can be written only in pairs", bytes->name);
  }
  for (Expr& index : indices) index = index->is_data ? b.let("index", index, where) : index;
  const Expr shift = locate_nibble(bytes, indices);
  const Expr bits = b.let("bits", apply(Op::ShiftLeft, {encode_nibble(kind, value), shift}), where);
  const Expr other_half = apply(Op::ShiftRight, {byte(0xF0), shift});
  if (bytes->scope == Scope::Local) {
    return b.store(bytes, indices, (cast(Scalar::U8, load(bytes, indices)) && other_half) || bits, where);
  }
  b.atomic(Op::And, bytes, indices, other_half, MemoryOrder::Relaxed, where);
  b.atomic(Op::Or, bytes, indices, bits, MemoryOrder::Relaxed, where);
}

}  // namespace tile
