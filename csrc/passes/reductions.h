#pragma once

#include <vector>

#include "passes/team.h"

namespace tile {

// How the partial results of a reduction meet once each thread has folded its own registers.
struct ReductionPlan {
  // A digit of the thread index: thread / weight % extent.
  struct Part {
    int64_t weight = 1;
    int64_t extent = 1;
  };

  Scalar scalar;  // of partial results: f32 for narrower floats
  std::vector<int> kept_dims;
  std::vector<int64_t> shuffle_masks;  // lanes that exchange directly
  std::vector<Part> parts;             // threads that meet in shared memory
  int64_t blocks = 1;                  // blocks of the cluster that read each other's

  ReductionPlan(const Reduce& reduce, const Team& team);

  int64_t part_count() const;
  bool needs_scratch() const { return !parts.empty() || blocks > 1; }
};

// The source's dimension behind each of the destination's, as Layout::select takes them.
std::vector<int> result_dims(const Reduce& reduce);

}  // namespace tile
