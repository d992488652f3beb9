// Decides which values are computed on the spot by each of their readers, and which of the rest share a kernel.
#pragma once

#include "graph/tracer.h"

namespace tile::graph {

// A value that is computed in one place only, and stored if another kernel reads it.
struct Root {
  std::vector<Tracer::Read> reads;  // of other roots and of given values, through all that is computed on the spot
  int cost = 0;                     // in arithmetic operations for each point
  bool has_checks = false;
};

// By value. Absent for those that are given, dead or computed on the spot.
using Roots = std::vector<std::optional<Root>>;

Roots find_roots(const Lowered& lowered);

// The points that a definition's own kernel would walk, in the order of its memory.
Spans spans_of(const Lowered& lowered, ValueId id);
// Whether nothing that reads memory may move across the event.
bool is_barrier(const Lowered& lowered, const Event& event);

// One kernel, or one fallback.
struct Group {
  ValueIds members;  // in the order of their definitions
  ValueIds stored;   // those that are read elsewhere
  Spans spans;
  const Event* fallback = nullptr;
};

// In an order that can run.
std::vector<Group> group_roots(const Lowered& lowered, const Roots& roots);

Size points_in(const Spans& spans);
// Whether each point reads the element with its own number.
bool is_identity(const Tracer::Read& read, const Size& points);

}  // namespace tile::graph
