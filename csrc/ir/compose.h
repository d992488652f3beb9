// Operations that are written in terms of others, and so need nothing from passes or targets.
#pragma once

#include "ir/builder.h"

namespace tile {

// destination[i] = combine(source[0..i]) along dimension `dim` of the source's buffer, or of source[i..] in `reverse`,
// in the destination's type. The regions pair as a copy's do, and may be the same.
void scan(Builder& b, Op combine, const Region& source, int dim, const Region& destination, bool reverse = false,
          Location where = Location::current());

// An atomic update of each element of `destination` with the one that a copy from `source` would put there.
void atomic_copy(Builder& b, Op combine, const Region& source, const Region& destination,
                 MemoryOrder order = MemoryOrder::Relaxed, Location where = Location::current());

// The `value` of another lane. Lanes form groups of `width`, a power of two up to the size of a wave. The whole wave
// must take part, or else the `members` of ir/instruction.h.
enum class ShuffleKind : uint8_t {
  Index,  // lane `operand` of the group, modulo its width
  Up,     // `operand` lanes lower, or the lane's own where the group has none
  Down,   // likewise higher
  Xor,    // the lane's index ^ `operand`, or the lane's own where that lies in a later group
};
Expr shuffle(Builder& b, ShuffleKind kind, const Expr& value, const Expr& operand, int width, const Expr& lane,
             const Expr& members = {}, Location where = Location::current());
// A u64 with a bit for each lane of the wave in which the condition holds.
Expr ballot(Builder& b, const Expr& condition, const Expr& members = {}, Location where = Location::current());
Expr active_lanes(Builder& b, Location where = Location::current());

// Elements of four bits. A buffer of i8 or u8 holds them in pairs along its last dimension, the first in the low bits,
// so their last index counts half bytes.
enum class Nibble : uint8_t { I4, U4, E2M1 };

// An i8, a u8 or an f32, from the low four bits of a u8.
Expr decode_nibble(Nibble kind, const Expr& bits);
// A u8 below 16. Integers wrap. E2M1 is the nearest value, ties to even, and 6 for a NaN.
Expr encode_nibble(Nibble kind, const Expr& value);
Expr load_nibble(Nibble kind, const Buffer& bytes, Exprs indices);
// Safe beside another thread's store to the other half of the byte, and so far slower than a store of both halves.
// Fragments cannot be written in halves.
void store_nibble(Builder& b, Nibble kind, const Buffer& bytes, Exprs indices, const Expr& value,
                  Location where = Location::current());

}  // namespace tile
