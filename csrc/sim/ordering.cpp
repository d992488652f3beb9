#include "sim/ordering.h"

#include <algorithm>

namespace tile::sim {
namespace {

void raise_all(std::vector<Time>& times, const std::vector<Time>& others) {
  if (times.size() < others.size()) times.resize(others.size());
  for (size_t i = 0; i < others.size(); ++i) times[i] = std::max(times[i], others[i]);
}

void update(WaveClocks& wave, Mask lanes, FunctionRef<void(Clock&)> change) {
  for (size_t i = 0, count = wave.views.size(); i < count; ++i) {
    const Mask affected = wave.views[i].lanes & lanes;
    if (affected == 0) continue;
    auto clock = std::make_shared<Clock>(*wave.views[i].clock);
    change(*clock);
    if (affected == wave.views[i].lanes) {
      wave.views[i].clock = std::move(clock);
    } else {
      wave.views[i].lanes &= ~affected;
      wave.views.push_back({affected, std::move(clock)});
    }
  }
}

}  // namespace

Time Clock::at(int64_t cluster, Agent agent, int64_t own_cluster) const {
  const Times* times = &times_;
  if (cluster != own_cluster) {
    const auto found = earlier_clusters_.find(cluster);
    if (found == earlier_clusters_.end()) return 0;
    times = found->second.get();
  }
  return agent < times->size() ? (*times)[agent] : 0;
}

void Clock::raise(Agent agent, Time time) {
  if (times_.size() <= agent) times_.resize(agent + 1);
  times_[agent] = std::max(times_[agent], time);
}

void Clock::join(const Clock& other) {
  raise_all(times_, other.times_);
  for (const auto& [cluster, times] : other.earlier_clusters_) {
    auto& own = earlier_clusters_.try_emplace(cluster, times).first->second;
    if (own == times) continue;
    auto joined = std::make_shared<Times>(*own);
    raise_all(*joined, *times);
    own = std::move(joined);
  }
}

Clock Clock::exported(int64_t own_cluster) const {
  Clock result;
  result.earlier_clusters_ = earlier_clusters_;
  result.earlier_clusters_[own_cluster] = std::make_shared<Times>(times_);
  return result;
}

void WaveClocks::acquire(Mask lanes, const Clock& clock) {
  update(*this, lanes, [&](Clock& own) { own.join(clock); });
}

void WaveClocks::learn(Mask lanes, Agent other, Time past) {
  update(*this, lanes, [&](Clock& own) { own.raise(other, past); });
}

Ordering::Ordering(int64_t cluster, int waves, int wave_size)
    : cluster_(cluster), waves_(waves), wave_size_(wave_size), agents_(waves * (1 + wave_size)) {}

void Ordering::release(WaveClocks& wave, Mask lanes, Clock& into) const {
  for (const WaveClocks::View& view : wave.views) {
    if ((view.lanes & lanes) != 0) into.join(*view.clock);
  }
  if (lanes == wave.all) {
    into.raise(wave.agent, wave.time);
  } else {
    for (const int lane : LanesOf{lanes}) into.raise(lane_agent(wave.agent, lane), wave.time);
  }
  ++wave.time;
}

bool Ordering::knows(const WaveClocks& wave, Mask lanes, Agent agent, Time time) const {
  return std::ranges::all_of(wave.views, [&](const WaveClocks::View& view) {
    return (view.lanes & lanes) == 0 || view.clock->at(cluster_, agent, cluster_) >= time;
  });
}

Mask Ordering::unordered(const Event& earlier, const Clock& clock) const {
  if (clock.at(earlier.cluster, earlier.agent, cluster_) >= earlier.time) return 0;
  if (earlier.is_asynchronous()) return earlier.lanes;
  Mask lanes = 0;
  for (const int lane : LanesOf{earlier.lanes}) {
    if (clock.at(earlier.cluster, lane_agent(earlier.wave, lane), cluster_) < earlier.time) lanes |= lane_bit(lane);
  }
  return lanes;
}

Mask Ordering::unordered(const Event& earlier, const WaveClocks& wave, Mask lanes) const {
  Mask result = 0;
  for (const WaveClocks::View& view : wave.views) {
    if ((view.lanes & lanes) != 0) result |= unordered(earlier, *view.clock);
  }
  const bool same_wave = earlier.agent == wave.agent && earlier.cluster == cluster_;
  return same_wave && std::has_single_bit(lanes) ? result & ~lanes : result;
}

}  // namespace tile::sim
