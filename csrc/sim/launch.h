// What the clusters of one launch have in common: code, global memory and tensor maps.
#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "sim/bytecode.h"
#include "sim/history.h"
#include "sim/simulator.h"

namespace tile::sim {

// The value of a size or stride.
int64_t evaluate_size(const Expr& expr, const ScalarValues& scalars);

// A global buffer bound to host memory.
class GlobalArray {
 public:
  GlobalArray(const Buffer& buffer, const ScalarValues& scalars, void* data);
  // A workspace, which owns its memory.
  GlobalArray(const Buffer& buffer, const ScalarValues& scalars);

  int64_t address() const { return reinterpret_cast<int64_t>(data); }
  bool is_workspace() const { return storage_ != nullptr; }
  // Whether these bytes belong to elements, and so lie neither outside the buffer nor in a gap between its rows.
  bool holds(int64_t offset, int64_t count) const;

  const BufferNode* buffer;
  Shape shape;
  Shape strides;
  uint8_t* data;
  int64_t bytes = 0;  // from the first element to the end of the last
  History history;
  bool is_tracked = false;  // a tensor that the launch only reads has no races, and needs no history

 private:
  bool is_mapped(int64_t address) const;

  mutable int64_t mapped_page_ = -1;  // the last that was asked about
  std::vector<int> gapped_dims_;      // by falling stride; empty if there are no gaps or the dimensions interleave
  std::shared_ptr<void> storage_;
};

// A tensor map as the driver would accept it.
struct EncodedMap {
  GlobalArray* array = nullptr;
  Shape extents;
  Shape byte_strides;
  Shape box;
  int swizzle_bytes = 0;
};

struct SignalRecord {
  int64_t cluster = 0;
  Clock clock;
};

class Launch {
 public:
  // Throws unless the target could launch the kernel.
  Launch(const Kernel& kernel, const Target& target, const ScalarValues& scalars, std::vector<GlobalArray>& arrays);

  int64_t clusters() const { return grid[0] / kernel.cluster * grid[1] * grid[2]; }
  int waves_per_block() const { return (kernel.threads + target.wave_size - 1) / target.wave_size; }
  std::array<int64_t, 3> block_index(int64_t cluster, int rank) const;
  GlobalArray& array(const BufferNode* buffer) const;

  // "block (2, 0, 0)"
  std::string block_name(int64_t cluster, int rank) const;
  // "thread 37 of block (2, 0, 0)", "threads 32-63 of block (2, 0, 0)". Waves count through the cluster.
  std::string thread_names(int64_t cluster, int wave, Mask lanes) const;

  template <class... Args>
  [[noreturn]] void fault(Location where, FormatString<Args...> pattern, const Args&... args) const {
    report(where, format(pattern, args...));
  }

  const Kernel& kernel;
  const Target& target;
  std::vector<GlobalArray>& arrays;
  std::array<int64_t, 3> grid = {};
  std::vector<EncodedMap> maps;
  Bytecode code;
  std::map<int64_t, SignalRecord> signals;          // by address
  std::map<const uint8_t*, SignalRecord> releases;  // by atomics on global memory

 private:
  [[noreturn]] void report(Location where, const std::string& message) const;
  void check_limits() const;
  void track_written_arrays();
  EncodedMap encode(const TensorMap& map) const;
};

// "shared buffer a_tile"
std::string buffer_name(const BufferNode* buffer);
// "gemm.cpp:41"
std::string line_name(Location where);
// Whether a value is what the bounds promise, and how a message says what they do.
bool satisfies(const Bounds& bounds, int64_t value);
std::string promise_text(const Bounds& bounds);

}  // namespace tile::sim
