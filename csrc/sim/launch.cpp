#include "sim/launch.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>

#include "ir/walk.h"
#include "targets/opcodes.h"

namespace tile::sim {
namespace {

constexpr int64_t kWorkspaceAlignment = 256;
constexpr int64_t kAddressSpace = int64_t{1} << 57;
constexpr int64_t kMaxGridHeight = 65535;
constexpr int64_t kMostThreadsPerUnit = 2048;

}  // namespace

int64_t evaluate_size(const Expr& expr, const ScalarValues& scalars) {
  return evaluate(expr, [&](const Expr& leaf) { return scalars.at(leaf.get()); });
}

GlobalArray::GlobalArray(const Buffer& buffer, const ScalarValues& scalars, void* data)
    : buffer(buffer.get()), data(static_cast<uint8_t*>(data)) {
  std::vector<int> dims;
  for (int dim = 0; dim < buffer->rank(); ++dim) {
    shape.push_back(evaluate_size(buffer->shape[dim], scalars));
    strides.push_back(evaluate_size(buffer->strides[dim], scalars));
    if (shape[dim] < 0 || strides[dim] < 0) {
      fail("{} has extent {} and stride {} in dimension {}; neither may be negative", buffer_name(this->buffer),
           shape[dim], strides[dim], dim);
    }
    if (shape[dim] > 1 && strides[dim] > 0) dims.push_back(dim);
  }
  if (buffer->is_absolute() || std::ranges::contains(shape, 0)) return;

  // Strides that carry addresses round 2^64 say nothing of where the tensor ends.
  if (std::ranges::any_of(dims, [&](int dim) { return shape[dim] - 1 > kAddressSpace / strides[dim]; })) {
    bytes = kAddressSpace;
    return;
  }

  std::ranges::sort(dims, {}, [&](int dim) { return strides[dim]; });
  int64_t span = 1;
  bool has_gaps = false;
  bool interleaves = false;
  for (const int dim : dims) {
    has_gaps |= strides[dim] > span;
    interleaves |= strides[dim] < span;
    span += (shape[dim] - 1) * strides[dim];
  }
  if (has_gaps && !interleaves) gapped_dims_.assign(dims.rbegin(), dims.rend());
  bytes = span * byte_size(buffer->scalar);
  history = History(bytes + kLineBytes);
}

GlobalArray::GlobalArray(const Buffer& buffer, const ScalarValues& scalars) : GlobalArray(buffer, scalars, nullptr) {
  storage_.reset(std::aligned_alloc(kWorkspaceAlignment, round_up(bytes + 1, kWorkspaceAlignment)), std::free);
  if (!storage_) fail("there is no memory for the {} bytes of workspace {}", bytes, buffer->name);
  data = static_cast<uint8_t*>(storage_.get());
}

bool GlobalArray::is_mapped(int64_t address) const {
  static const int64_t page_bytes = sysconf(_SC_PAGESIZE);
  const int64_t page = address & -page_bytes;
  if (page != mapped_page_ && msync(std::bit_cast<void*>(page), 1, MS_ASYNC) != 0) return false;
  mapped_page_ = page;
  return true;
}

bool GlobalArray::holds(int64_t offset, int64_t count) const {
  if (buffer->is_absolute()) return is_mapped(offset) && is_mapped(offset + count - 1);
  if (offset < 0 || offset > bytes - count) return false;
  if (gapped_dims_.empty()) return true;
  const auto is_element = [&](int64_t byte) {
    int64_t rest = byte / byte_size(buffer->scalar);
    for (const int dim : gapped_dims_) {
      if (rest / strides[dim] >= shape[dim]) return false;
      rest %= strides[dim];
    }
    return rest == 0;
  };
  return is_element(offset) && is_element(offset + count - 1);
}

Launch::Launch(const Kernel& kernel, const Target& target, const ScalarValues& scalars,
               std::vector<GlobalArray>& arrays)
    : kernel(kernel), target(target), arrays(arrays) {
  for (size_t dim = 0; dim < grid.size(); ++dim) grid[dim] = evaluate_size(kernel.grid[dim], scalars);
  check_limits();
  if (clusters() == 0) return;
  for (const TensorMap& map : kernel.tensor_maps) maps.push_back(encode(map));
  code = assemble(kernel, target, scalars, [&](const BufferNode* buffer) { return array(buffer).address(); });
  track_written_arrays();
}

void Launch::check_limits() const {
  if (kernel.threads > target.max_threads) {
    fault({}, "a block has {} threads, and {} allows {}", kernel.threads, target.name, target.max_threads);
  }
  if (kernel.cluster > target.max_cluster || grid[0] % kernel.cluster != 0) {
    fault({}, "a cluster of {} blocks must divide the grid's width of {}, and {} allows at most {}", kernel.cluster,
          grid[0], target.name, target.max_cluster);
  }
  if (std::ranges::min(grid) < 0 || grid[0] > std::numeric_limits<int32_t>::max() ||
      std::max(grid[1], grid[2]) > kMaxGridHeight) {
    fault({}, "a grid of {}x{}x{} blocks cannot be launched", grid[0], grid[1], grid[2]);
  }
  if (kernel.shared_bytes > target.shared_bytes_per_block) {
    fault({}, "a block needs {} bytes of shared memory, and {} has {}", kernel.shared_bytes, target.name,
          target.shared_bytes_per_block);
  }
  // Registers may allow fewer still.
  const int64_t resident =
      target.units * std::min<int64_t>(kMostThreadsPerUnit / kernel.threads,
                                       target.shared_bytes_per_unit /
                                           std::max<int64_t>(kernel.shared_bytes + target.shared_bytes_reserved, 1));
  if (kernel.cooperative && clusters() * kernel.cluster > resident) {
    fault({}, "a grid barrier needs all {} blocks running at once, and {} holds at most {}",
          clusters() * kernel.cluster, target.name, resident);
  }
  walk(kernel.body, [&](const Stmt& stmt) {
    const auto* instruction = stmt.as<Instruction>();
    if (instruction == nullptr || offers(target, instruction->opcode)) return;
    fault(stmt.where, "{} has no {}", target.name, name_of(instruction->opcode));
  });
}

// The limits are those of cuTensorMapEncodeTiled.
EncodedMap Launch::encode(const TensorMap& map) const {
  EncodedMap result = {.array = &array(map.buffer.get()), .box = map.box, .swizzle_bytes = map.swizzle_bytes};
  const auto require = [&](bool holds, const char* what, int64_t value, const char* rule) {
    if (!holds) fault({}, "the tensor map of {} has {} {}, which must be {}", map.buffer->name, what, value, rule);
  };
  const auto rank = static_cast<int64_t>(map.dims.size());
  const int64_t element = byte_size(map.buffer->scalar);
  const int swizzle = map.swizzle_bytes;
  require(rank <= 5, "rank", rank, "at most 5");
  require(result.array->address() % 16 == 0, "address", result.array->address(), "a multiple of 16");
  require(swizzle == 0 || swizzle == 32 || swizzle == 64 || swizzle == 128, "swizzle", swizzle, "0, 32, 64 or 128");
  for (int i = 0; i < rank; ++i) {
    const int64_t extent = result.extents.emplace_back(result.array->shape.at(map.dims[i]));
    const int64_t stride = result.array->strides[map.dims[i]] * element;
    require(extent >= 1 && extent <= int64_t{1} << 32, "extent", extent, "1 to 2^32");
    require(map.box[i] >= 1 && map.box[i] <= 256, "box side", map.box[i], "1 to 256");
    if (i == 0) {
      require(stride == element || extent == 1, "innermost byte stride", stride, "the size of an element");
    } else {
      require(stride % 16 == 0 && stride < int64_t{1} << 40, "byte stride", stride, "a multiple of 16 below 2^40");
    }
    result.byte_strides.push_back(i == 0 ? element : stride);
  }
  const int64_t row = map.box[0] * element;
  require(row % 16 == 0, "a box row of byte size", row, "a multiple of 16");
  require(swizzle == 0 || row == swizzle, "a box row of byte size", row, "the width of its swizzle");
  return result;
}

void Launch::track_written_arrays() {
  for (GlobalArray& each : arrays) {
    each.history.forget_accesses();
    each.is_tracked = each.is_workspace();
  }
  for (const Step& step : code.steps) {
    if (step.action == Action::Store && code.transfers[step.index].buffer->scope == Scope::Global) {
      array(code.transfers[step.index].buffer).is_tracked = true;
    }
  }
  for (const Call& call : code.calls) {
    if (call.opcode == Opcode::BulkStore || call.opcode == Opcode::BulkAdd) {
      const Register map = call.inputs[0].registers[0];
      maps.at(code.constants.at(static_cast<size_t>(-1 - map) * target.wave_size)).array->is_tracked = true;
    } else if (call.opcode == Opcode::Signal || call.opcode == Opcode::AwaitSignal) {
      for (GlobalArray& each : arrays) {
        each.is_tracked |= call.inputs[0].buffer == nullptr || call.inputs[0].buffer == each.buffer;
      }
    }
  }
}

std::array<int64_t, 3> Launch::block_index(int64_t cluster, int rank) const {
  const int64_t block = cluster * kernel.cluster + rank;
  return {block % grid[0], block / grid[0] % grid[1], block / grid[0] / grid[1]};
}

GlobalArray& Launch::array(const BufferNode* buffer) const {
  return *std::ranges::find(arrays, buffer, &GlobalArray::buffer);
}

std::string Launch::block_name(int64_t cluster, int rank) const {
  const auto [x, y, z] = block_index(cluster, rank);
  return grid[1] * grid[2] == 1 ? format("block {}", x) : format("block ({}, {}, {})", x, y, z);
}

std::string Launch::thread_names(int64_t cluster, int wave, Mask lanes) const {
  const int base = wave % waves_per_block() * target.wave_size;
  std::string names = std::has_single_bit(lanes) ? "thread " : "threads ";
  for (Mask rest = lanes; rest != 0;) {
    const int first = first_lane(rest);
    const int count = std::countr_one(rest >> first);
    names += count == 1 ? format("{}", base + first) : format("{}-{}", base + first, base + first + count - 1);
    rest &= ~first_lanes(first + count);
    if (rest != 0) names += ", ";
  }
  return names + " of " + block_name(cluster, wave / waves_per_block());
}

void Launch::report(Location where, const std::string& message) const {
  throw SimulationError(format("{}in kernel {}: {}", where.prefix(), kernel.name, message));
}

std::string buffer_name(const BufferNode* buffer) {
  if (buffer == nullptr) return "shared memory";
  const char* scope = buffer->scope == Scope::Global ? "global" : buffer->scope == Scope::Shared ? "shared" : "local";
  return format("{} buffer {}", scope, buffer->name);
}

std::string line_name(Location where) {
  const std::string prefix = where.prefix();
  return prefix.empty() ? "an unknown line" : prefix.substr(0, prefix.rfind(':'));
}

bool satisfies(const Bounds& bounds, int64_t value) {
  return value >= bounds.min && value <= bounds.max && (bounds.multiple_of <= 1 || value % bounds.multiple_of == 0);
}

std::string promise_text(const Bounds& bounds) {
  const std::string range = format("in [{}, {}]", bounds.min, bounds.max);
  return bounds.multiple_of > 1 ? format("a multiple of {} {}", bounds.multiple_of, range) : range;
}

}  // namespace tile::sim
