// A program traced for any sizes and addresses promises little, and promises are what earn wide accesses and bulk
// copies. Each call therefore runs a variant that is compiled on the few facts about it that can change the code.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "runtime/device.h"
#include "runtime/once_map.h"

namespace tile {

// What a variant knows of a size or stride.
enum class SizeFact : uint8_t {
  None,
  Positive,
  Aligned,  // positive, and keeps the rows that it measures a whole number of vectors long
  One,      // a stride
};

struct Facts {
  std::vector<SizeFact> scalars;
  std::vector<int64_t> alignments;  // of the tensors, in bytes
  // Tensors that are the same elements as an earlier one. Passes see that, as the variant uses that one for both.
  std::map<size_t, size_t> twins;

  bool operator<(const Facts& other) const {
    return std::tie(scalars, alignments, twins) < std::tie(other.scalars, other.alignments, other.twins);
  }
};

class Variants {
 public:
  // No access needs more.
  static constexpr int64_t kVectorBytes = 16;

  explicit Variants(Program program);

  const Program& program() const { return program_; }
  // `alignments` are the largest powers of two that divide the tensors' addresses.
  Facts facts_of(std::span<const int64_t> scalars, std::span<const int64_t> alignments) const;
  // Those of fresh, row-major tensors of round sizes.
  Facts usual_facts() const;

  // It takes the same scalars and tensors, in the same order.
  Program specialize(const Facts& facts) const;
  // May be called from several threads at once.
  const Executable& compile(Device& device, const Facts& facts) const;

 private:
  // How the tensors' shapes and strides use a scalar.
  struct Use {
    bool measures = false;
    bool is_size = false;
    bool is_last_stride = false;
    int64_t useful_multiple = 1;
  };

  Program program_;
  std::vector<Use> uses_;
  mutable OnceMap<std::pair<const Device*, Facts>, const Executable*> executables_;
};

}  // namespace tile
