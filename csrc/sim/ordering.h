// Happens-before, by vector clocks.
//
// An agent is anything with a time of its own. A wave's time advances whenever some of its lanes publish what they did.
// An asynchronous operation belongs to a further agent, whose time counts commit groups or mbarrier phases. Nobody
// learns of that time except through the wait that covers it, so until then the operation is unordered with everything.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "ir/stmt.h"
#include "sim/lanes.h"

namespace tile::sim {

using Agent = uint32_t;
using Time = uint32_t;

// An access to memory by some lanes of a wave, or on their behalf.
struct Event {
  const Stmt* stmt = nullptr;
  const BufferNode* buffer = nullptr;  // absent if the address does not tell
  Mask lanes = 0;
  int64_t cluster = 0;
  Agent agent = 0;
  Time time = 0;  // zero precedes everything
  uint16_t wave = 0;
  uint16_t bytes = 0;            // in a history: a bit for each byte of the line
  std::optional<Opcode> opcode;  // absent for Load and Store
  uint8_t swizzle = 0;           // of a bulk load or a descriptor, in bytes
  bool writes = false;
  bool is_atomic = false;
  bool may_find_undefined = false;  // an atomic that only clears bits

  bool is_asynchronous() const { return agent != wave; }
};

// The latest time of each agent that is known to be past.
class Clock {
 public:
  Time at(int64_t cluster, Agent agent, int64_t own_cluster) const;
  void raise(Agent agent, Time time);
  void join(const Clock& other);
  // The same knowledge, for use in a later cluster.
  Clock exported(int64_t own_cluster) const;

 private:
  using Times = std::vector<Time>;

  Times times_;
  std::map<int64_t, std::shared_ptr<const Times>> earlier_clusters_;
};

// What each lane of a wave knows. Lanes that know the same share a clock.
struct WaveClocks {
  struct View {
    Mask lanes;
    std::shared_ptr<const Clock> clock;
  };

  Agent agent = 0;
  Mask all = 0;
  Time time = 1;
  std::vector<View> views;

  void acquire(Mask lanes, const Clock& clock);
  void learn(Mask lanes, Agent other, Time past);
  // After a barrier, whose clock includes all that the lanes knew.
  void adopt(std::shared_ptr<const Clock> clock) { views = {{all, std::move(clock)}}; }
};

// The agents of one cluster: first its waves, then each of their lanes, then the rest as they appear.
class Ordering {
 public:
  Ordering(int64_t cluster, int waves, int wave_size);

  Agent new_agent() { return agents_++; }
  // Adds to `into` all that the lanes know and have done.
  void release(WaveClocks& wave, Mask lanes, Clock& into) const;

  bool knows(const WaveClocks& wave, Mask lanes, Agent agent, Time time) const;
  // The lanes of `earlier` that do not happen before the given point.
  Mask unordered(const Event& earlier, const Clock& clock) const;
  Mask unordered(const Event& earlier, const WaveClocks& wave, Mask lanes) const;

 private:
  Agent lane_agent(Agent wave, int lane) const { return waves_ + wave * wave_size_ + lane; }

  int64_t cluster_;
  Agent waves_;
  Agent wave_size_;
  Agent agents_;
};

}  // namespace tile::sim
