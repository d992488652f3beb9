#include "sim/history.h"

#include <ranges>

namespace tile::sim {
namespace {

void drop_bytes(std::vector<Event>& events, uint16_t bytes) {
  for (Event& event : events) event.bytes &= ~bytes;
  std::erase_if(events, [](const Event& event) { return event.bytes == 0; });
}

}  // namespace

void Line::add_write(const Event& write) {
  drop_bytes(writes, write.bytes);
  drop_bytes(reads, write.bytes);
  writes.push_back(write);
  written |= write.bytes;
}

void Line::add_read(const Event& read, FunctionRef<bool(const Event&)> precedes) {
  has_atomics |= read.is_atomic;
  // A wave runs until it blocks, so reads by its other lanes are the newest.
  for (Event& other : std::views::reverse(reads)) {
    if (other.agent != read.agent || other.time != read.time || other.cluster != read.cluster) break;
    if (other.bytes == read.bytes && other.stmt == read.stmt && other.opcode == read.opcode &&
        other.is_atomic == read.is_atomic) {
      other.lanes |= read.lanes;
      return;
    }
  }
  if (reads.size() == reads.capacity()) {
    std::erase_if(reads, [&](const Event& other) {
      return (other.bytes & ~read.bytes) == 0 && other.is_atomic == read.is_atomic && precedes(other);
    });
    reads.reserve(2 * reads.size() + 2);
  }
  reads.push_back(read);
}

History::History(int64_t bytes) : pages_(ceil_div(bytes, int64_t{kPageBytes})) {}

void History::forget_accesses() {
  for (const std::unique_ptr<Page>& page : pages_) {
    if (!page) continue;
    for (Line& line : *page) line = {.written = line.written};
  }
}

}  // namespace tile::sim
