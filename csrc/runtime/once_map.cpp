#include "runtime/once_map.h"

#include <pthread.h>

namespace tile {
namespace {

std::shared_mutex fork_gate;

// The child's thread is not the one that took the lock, so it starts with a new one.
[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { fork_gate.lock(); }, [] { fork_gate.unlock(); }, [] { std::construct_at(&fork_gate); });

}  // namespace

std::shared_lock<std::shared_mutex> hold_off_fork() { return std::shared_lock(fork_gate); }

}  // namespace tile
