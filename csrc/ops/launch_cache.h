#pragma once

#include <c10/util/hash.h>

#include <unordered_map>

namespace tile {

// What `make` gave for an equal key on this thread, so a repeated call takes no lock. A key has a member `hash()`.
// Starting afresh compiles nothing again.
template <class Key, class Make>
const auto& cached_launch(const Key& key, const Make& make) {
  constexpr size_t kLaunchesPerThread = 4096;
  constexpr auto hash = [](const Key& each) static { return each.hash(); };
  thread_local std::unordered_map<Key, decltype(make()), decltype(hash)> launches;
  if (const auto found = launches.find(key); found != launches.end()) return found->second;
  auto launch = make();
  if (launches.size() >= kLaunchesPerThread) launches.clear();
  return launches.emplace(key, std::move(launch)).first->second;
}

}  // namespace tile
