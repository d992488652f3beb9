// How many registers a kernel needs, and who gets them.
#pragma once

#include "ir/program.h"
#include "targets/target.h"

namespace tile {

constexpr int kRegisterBytes = 4;

// The most bytes of fragments that are in use together. One from before a loop is in use throughout that loop.
int64_t peak_fragment_bytes(const Block& body);

// For a kernel that ends in two roles, the consumers and a producer. The producer needs few registers, and gives up
// the rest if the consumers would be cramped, or if that makes room for another block on the multiprocessor.
void budget_registers(Kernel& kernel, const Target& target);

}  // namespace tile
