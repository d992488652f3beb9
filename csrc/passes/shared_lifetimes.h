#pragma once

#include <unordered_map>
#include <vector>

#include "ir/program.h"
#include "targets/target.h"

namespace tile {

// When each shared buffer's contents matter, as intervals of statements numbered in program order.
class SharedLifetimes {
 public:
  struct Interval {
    int first = 0;
    int last = 0;

    bool meets(const Interval& other) const { return first <= other.last && other.first <= last; }
    bool holds(const Interval& other) const { return first <= other.first && other.last <= last; }
  };

  struct Plan {
    std::vector<std::pair<Buffer, int64_t>> addresses;
    int64_t bytes = 0;
  };

  explicit SharedLifetimes(const Kernel& kernel);

  // Gives each buffer the lowest address that is free for all of its life.
  Plan plan() const;
  // The memory taken while a statement of the kernel runs, alignment included.
  int64_t bytes_live_at(const Stmt& stmt) const;

 private:
  struct Lifetime {
    Buffer buffer;
    Interval live;
  };

  std::unordered_map<const Stmt*, Interval> spans_;
  std::vector<Lifetime> lifetimes_;  // in order of first use
};

// What a shared buffer's address must be a multiple of.
int64_t shared_alignment(const Buffer& buffer);

// What a block's budget surely leaves, even if no two buffers can overlap.
int64_t spare_shared_bytes(const Kernel& kernel, const Target& target);

}  // namespace tile
