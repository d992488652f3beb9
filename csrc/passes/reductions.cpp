#include "passes/reductions.h"

#include <algorithm>

namespace tile {

ReductionPlan::ReductionPlan(const Reduce& reduce, const Team& team)
    : scalar(reduce.source->scalar), kept_dims(result_dims(reduce)) {
  if (is_float(scalar)) scalar = std::max(scalar, Scalar::F32);
  const Layout& source = *reduce.source->layout;
  int64_t weight = 1;
  for (const Digit& digit : source.digits(Axis::Thread)) {
    Part part{weight, digit.extent};
    weight *= digit.extent;
    if (digit.dim != reduce.dim) continue;
    while (team.has_whole_waves() && is_power_of_two(part.weight) && part.weight < team.wave_size &&
           part.extent % 2 == 0) {
      shuffle_masks.push_back(part.weight);
      part = {part.weight * 2, part.extent / 2};
    }
    if (part.extent > 1) parts.push_back(part);
  }
  for (const Digit& digit : source.digits(Axis::Block)) blocks *= digit.dim == reduce.dim ? digit.extent : 1;
}

int64_t ReductionPlan::part_count() const {
  int64_t count = 1;
  for (const Part& part : parts) count *= part.extent;
  return count;
}

std::vector<int> result_dims(const Reduce& reduce) {
  const int rank = reduce.source->rank();
  // A single result may be a fragment of one element.
  if (reduce.destination->rank() == rank) return {Digit::kReplica};
  std::vector<int> dims;
  for (int kept = 0; kept < rank; ++kept) {
    if (kept != reduce.dim) dims.push_back(kept);
  }
  return dims;
}

}  // namespace tile
