#pragma once

#include <unordered_map>
#include <vector>

#include "ir/program.h"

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

  struct Lifetime {
    Buffer buffer;
    Interval live;
  };

  explicit SharedLifetimes(const Kernel& kernel);

  // In order of first use.
  const std::vector<Lifetime>& lifetimes() const { return lifetimes_; }
  // The memory taken while a statement of the kernel runs, alignment included.
  int64_t bytes_live_at(const Stmt& stmt) const;

 private:
  std::unordered_map<const Stmt*, Interval> spans_;
  std::vector<Lifetime> lifetimes_;
};

// What a shared buffer's address must be a multiple of.
int64_t shared_alignment(const Buffer& buffer);

}  // namespace tile
