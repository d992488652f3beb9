// Many launches for the price of one: a device graph, whose nodes are pointed at each call's memory.
#pragma once

#include <memory>
#include <span>

#include "runtime/device.h"

namespace tile {

// For one thread at a time.
class Replay {
 public:
  virtual ~Replay() = default;
  // What the launches need in turn.
  virtual int64_t workspace_bytes() const = 0;
  // `tensors` has those of each launch in order. Does nothing and gives false if the stream is itself being captured.
  virtual bool run(std::span<void* const> tensors, void* workspace, void* stream) = 0;
};

// Null unless the launches' device has graphs. They must be of one device, and outlive the result.
std::unique_ptr<Replay> make_replay(std::span<const Launch* const> launches);

}  // namespace tile
