// Process-wide tables that are safe across threads and across fork.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>

namespace tile {

// A fork waits until nobody holds one of these, so the child inherits no lock that will never be released, whether
// ours or LLVM's. A thread may hold several.
[[nodiscard]] std::shared_lock<std::shared_mutex> hold_off_fork();

// Makes each key's value once and keeps it at one address. Different keys are made side by side.
template <class Key, class Value>
class OnceMap {
 public:
  // `make` returns a unique_ptr. If it throws, the next caller tries again.
  template <class Make>
  Value& get(const Key& key, const Make& make) {
    const auto no_fork = hold_off_fork();
    Entry& entry = entry_for(key);
    const std::scoped_lock lock(entry.mutex);
    // Never freed: at exit, other threads may still be using it, and the driver may already be gone.
    if (entry.value == nullptr) entry.value = make().release();
    return *entry.value;
  }

 private:
  struct Entry {
    std::mutex mutex;
    Value* value = nullptr;
  };

  Entry& entry_for(const Key& key) {
    const std::scoped_lock lock(mutex_);
    return (*entries_)[key];
  }

  std::mutex mutex_;
  std::map<Key, Entry>* entries_ = new std::map<Key, Entry>;
};

}  // namespace tile
