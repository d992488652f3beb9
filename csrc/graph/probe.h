// For rules that look at how an operand is computed.
#pragma once

#include "graph/lowering.h"

namespace tile::graph {

// A tracer over a tensor's points, with each dimension a part of its own.
struct Probe {
  Probe(const Lowering& l, const Sizes& sizes, Tracer::Locate locate);

  Tracer t;
  Indices at;
};

// If `id` is made by copying, a view of the memory that it is copied from. Where the copy only repeats each element of
// `repeated_dim`, the view has it once.
std::optional<ValueId> original_of(Lowering& l, ValueId id, int repeated_dim = -1);

// Whether it is adjacent along `dim`, and all else about it falls on whole vectors of 16 bytes.
bool lies_in_vectors(const Strided& tensor, int dim);

}  // namespace tile::graph
