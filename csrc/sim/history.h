// For each 16-byte line of a memory, the accesses that a new one could race with.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "sim/ordering.h"

namespace tile::sim {

constexpr int kLineBytes = 16;

struct Line {
  std::vector<Event> writes;  // the last of each byte
  std::vector<Event> reads;   // since then, and atomics: neither races with its like
  uint16_t written = 0;       // a bit for each byte
  bool has_atomics = false;

  void add_write(const Event& write);
  // A read that `precedes` the new one may be forgotten: whatever races with it races with the new one too.
  void add_read(const Event& read, FunctionRef<bool(const Event&)> precedes);
};

class History {
 public:
  explicit History(int64_t bytes = 0);

  // The line that holds a byte.
  Line& line(int64_t offset) {
    std::unique_ptr<Page>& page = pages_[static_cast<uint64_t>(offset) / kPageBytes];
    if (!page) page = std::make_unique<Page>();
    return (*page)[static_cast<uint64_t>(offset) % kPageBytes / kLineBytes];
  }

  // A launch follows all that earlier ones did, and inherits only which bytes they wrote.
  void forget_accesses();

 private:
  static constexpr int kPageBytes = 4096;
  using Page = std::array<Line, kPageBytes / kLineBytes>;

  std::vector<std::unique_ptr<Page>> pages_;
};

}  // namespace tile::sim
