// Loads and stores, and the checks that every access goes through.
#include <algorithm>
#include <bit>
#include <cstring>

#include "sim/cluster.h"

namespace tile::sim {
namespace {

Word decode(Scalar scalar, int size, const uint8_t* bytes) {
  Word word = 0;
  if (size == 4) {
    std::memcpy(&word, bytes, 4);  // the usual size, spared a call
  } else {
    std::memcpy(&word, bytes, size);
  }
  if (is_float(scalar)) return word;
  return wrap_to(scalar, static_cast<int64_t>(word));
}

bool is_collective(const Event& event) {
  return event.opcode == Opcode::LoadMatrix || event.opcode == Opcode::StoreMatrix;
}

bool uses_async_proxy(const Event& event) { return event.is_asynchronous() && event.opcode != Opcode::CopyAsync; }

bool on_one_line(const Stmt& a, const Stmt& b) {
  return &a == &b || (a.where.line != 0 && a.where.line == b.where.line && a.where.file == b.where.file);
}

}  // namespace

Event Cluster::event(const Wave& wave, Mask lanes, const BufferNode* buffer, bool writes) const {
  return {.stmt = statement(wave),
          .buffer = buffer,
          .lanes = lanes,
          .cluster = index_,
          .agent = wave.clocks.agent,
          .time = wave.clocks.time,
          .wave = static_cast<uint16_t>(wave.clocks.agent),
          .writes = writes};
}

Event Cluster::event(const Wave& wave, Mask lanes, const Call& call, const BufferNode* buffer, bool writes) const {
  Event result = event(wave, lanes, buffer, writes);
  result.opcode = call.opcode;
  return result;
}

void Cluster::transfer(Wave& wave, const Transfer& transfer, bool stores) {
  const BufferNode* buffer = transfer.buffer;
  const Word* mask = read(wave, transfer.mask);
  Mask lanes = 0;
  for (const int lane : LanesOf{wave.active}) lanes |= (mask[lane] & 1) << lane;
  if (!stores) std::fill_n(write(wave, transfer.values[0]), transfer.values.size() * lanes_, 0);
  if (buffer->scope == Scope::Local) return transfer_local(wave, transfer, lanes, stores);

  const int size = byte_size(buffer->scalar);
  const auto count = static_cast<int>(transfer.values.size());
  const int bytes = size * count;
  const int alignment = std::min(bytes & -bytes, launch_.target.vector_bytes);
  GlobalArray* array = buffer->scope == Scope::Global ? &launch_.array(buffer) : nullptr;
  std::vector<uint8_t> value(stores ? bytes : 0);
  const uint8_t* stored = stores && transfer.atomic == nullptr ? value.data() : nullptr;
  Event now = event(wave, 0, buffer, stores);
  now.is_atomic = transfer.atomic != nullptr;
  now.may_find_undefined =
      now.is_atomic && (transfer.atomic->combine == Op::And || transfer.atomic->combine == Op::Exchange);
  for (const int lane : LanesOf{lanes}) {
    now.lanes = lane_bit(lane);
    now.time = wave.clocks.time;
    // Clamped, so that a wild index cannot wrap round into the buffer.
    constexpr int64_t kFar = int64_t{1} << 59;
    const int64_t offset = std::clamp(static_cast<int64_t>(read(wave, transfer.offset)[lane]), -kFar, kFar) * size;
    for (int i = 0; stores && i < count; ++i) {
      std::memcpy(&value[static_cast<size_t>(i) * size], &read(wave, transfer.values[i])[lane], size);
    }
    uint8_t* memory = array != nullptr ? access(wave, now, *array, offset, bytes, alignment, stored)
                                       : access(wave, now, {wave.rank, buffer->address + offset, bytes, transfer.bytes},
                                                alignment, stored);
    if (now.is_atomic) {
      update_atomically(wave, transfer, lane, memory);
      continue;
    }
    if (stores) {
      std::memcpy(memory, stored, bytes);
      continue;
    }
    for (const Register out : transfer.values) {
      write(wave, out)[lane] = decode(buffer->scalar, size, memory);
      memory += size;
    }
  }
  if (transfer.previous == 0) return;
  for (const int lane : LanesOf{wave.active & ~lanes}) write(wave, transfer.previous)[lane] = 0;
}

void Cluster::update_atomically(Wave& wave, const Transfer& transfer, int lane, uint8_t* memory) {
  const Atomic& atomic = *transfer.atomic;
  if (atomic.order != MemoryOrder::Relaxed) {
    SignalRecord& record = (transfer.buffer->scope == Scope::Global ? launch_.releases : releases_)
                               .try_emplace(memory, SignalRecord{index_})
                               .first->second;
    if (record.cluster != index_) record = {index_, record.clock.exported(record.cluster)};
    if (atomic.order != MemoryOrder::Release) wave.clocks.acquire(lane_bit(lane), record.clock);
    if (atomic.order != MemoryOrder::Acquire) ordering_.release(wave.clocks, lane_bit(lane), record.clock);
  }
  const Scalar scalar = transfer.buffer->scalar;
  const Scalar wide = is_narrow_float(scalar) ? Scalar::F32 : scalar;
  const int size = byte_size(scalar);
  for (const Register value : transfer.values) {
    const Word old = decode(scalar, size, memory);
    std::array<Word, 2> words = {old, read(wave, value)[lane]};
    if (wide != scalar) convert(scalar, wide, 2, words.data(), words.data());
    Word result = read(wave, value)[lane];
    if (atomic.combine != Op::Exchange) {
      compute(atomic.combine, wide, 1, &result, &words.front(), &words.back(), nullptr);
      if (wide != scalar) convert(wide, scalar, 1, &result, &result);
    }
    std::memcpy(memory, &result, size);
    memory += size;
    if (transfer.previous != 0) write(wave, transfer.previous)[lane] = old;
  }
}

void Cluster::transfer_local(Wave& wave, const Transfer& transfer, Mask lanes, bool stores) {
  const int64_t elements = transfer.bytes / byte_size(transfer.buffer->scalar);
  const auto count = static_cast<int>(transfer.values.size());
  for (const int lane : LanesOf{lanes}) {
    const auto first = static_cast<int64_t>(read(wave, transfer.offset)[lane]);
    if (first < 0 || first > elements - count) {
      fault(wave, "out of bounds: {} covers {} elements from index {} of {}, which has {}",
            describe(event(wave, lane_bit(lane), transfer.buffer, stores)), count, first, buffer_name(transfer.buffer),
            elements);
    }
    for (int i = 0; i < count; ++i) {
      const Register element = transfer.first_local + static_cast<Register>(first) + i;
      if (code_.has_warpgroup_products) use_register(wave, element, stores);
      if (stores) {
        write(wave, element)[lane] = read(wave, transfer.values[i])[lane];
      } else {
        write(wave, transfer.values[i])[lane] = read(wave, element)[lane];
      }
    }
  }
}

void Cluster::access_peer(Wave& wave, const Call& call) {
  const Operand& address = call.inputs[0];
  const bool stores = call.opcode == Opcode::StorePeer;
  const Operand& value = stores ? call.inputs[2] : call.outputs[0];
  const int size = byte_size(value.scalar);
  for (const int lane : LanesOf{wave.active}) {
    const int rank = peer_rank(wave, call.inputs[1], lane);
    const Event now = event(wave, lane_bit(lane), call, address.buffer, stores);
    const SharedRange range = {rank, shared_offset(wave, address, lane), size, address.buffer_bytes};
    uint8_t* memory = access(wave, now, range, size);
    if (stores) {
      std::memcpy(memory, &read(wave, value.registers[0])[lane], size);
    } else {
      write(wave, value.registers[0])[lane] = decode(value.scalar, size, memory);
    }
    oblige(rank, now);
  }
}

int64_t Cluster::shared_offset(const Wave& wave, const Operand& address, int lane) const {
  return integer(wave, address, lane) - kSharedBase - wave.rank * kRankStride;
}

GlobalArray& Cluster::global_array(const Wave& wave, const Operand& address, int lane) const {
  if (address.buffer != nullptr && address.buffer->scope == Scope::Global) return launch_.array(address.buffer);
  const int64_t value = integer(wave, address, lane);
  for (GlobalArray& array : launch_.arrays) {
    if (value >= array.address() && value < array.address() + array.bytes) return array;
  }
  fault(wave, "out of bounds: {} uses address {:#x}, which is in no global buffer", who(wave, lane_bit(lane)), value);
}

uint8_t* Cluster::access(const Wave& wave, const Event& event, SharedRange range, int alignment,
                         const uint8_t* stored) {
  ThreadBlock& block = blocks_[range.rank];
  const int64_t origin = event.buffer != nullptr ? event.buffer->address : 0;
  const int64_t size = event.buffer != nullptr ? range.buffer_bytes : launch_.kernel.shared_bytes;
  const int64_t byte = range.offset - origin;
  if (byte < 0 || byte > size - range.bytes) {
    fault(wave, "out of bounds: {} covers {} bytes from byte {} of {}, which has {}", describe(event), range.bytes,
          byte, buffer_name(event.buffer), size);
  }
  if ((range.offset & (alignment - 1)) != 0) {
    fault(wave, "misaligned: {} needs a multiple of {} bytes, and byte {} of {} is at address {}", describe(event),
          alignment, byte, buffer_name(event.buffer), range.offset);
  }
  uint8_t* memory = &block.shared[range.offset];
  const bool repeats_value = stored != nullptr && std::memcmp(memory, stored, range.bytes) == 0;
  record(wave, event, block.history, range.offset, range.bytes, origin, true, repeats_value);
  return memory;
}

uint8_t* Cluster::access(const Wave& wave, const Event& event, GlobalArray& array, int64_t offset, int64_t bytes,
                         int alignment, const uint8_t* stored) {
  if (!array.holds(offset, bytes)) {
    if (array.buffer->is_absolute()) {
      fault(wave, "wild pointer: {} reaches address {:#x} through {}, and no memory is there", describe(event), offset,
            buffer_name(array.buffer));
    }
    const int size = byte_size(array.buffer->scalar);
    fault(wave, "out of bounds: {} covers {} elements from offset {} of {}, which has shape {} and strides {}",
          describe(event), bytes / size, offset / size, buffer_name(array.buffer), shape_text(array.shape),
          shape_text(array.strides));
  }
  if (((array.address() + offset) & (alignment - 1)) != 0) {
    fault(wave, "misaligned: {} needs a multiple of {} bytes, and byte {} of {} is at address {:#x}", describe(event),
          alignment, offset, buffer_name(array.buffer), array.address() + offset);
  }
  if (launch_.kernel.overlaps_predecessor && !ordering_.knows(wave.clocks, event.lanes, predecessor_, 1)) {
    fault(wave, "{} reaches {} before {}, while the last kernel may still be running", describe(event),
          buffer_name(array.buffer), name_of(Opcode::AwaitPredecessor));
  }
  auto* memory = std::bit_cast<uint8_t*>(array.address() + offset);
  if (array.is_tracked && !array.buffer->is_absolute()) {
    const bool repeats_value = stored != nullptr && std::memcmp(memory, stored, bytes) == 0;
    record(wave, event, array.history, offset, bytes, 0, array.is_workspace(), repeats_value);
  }
  return memory;
}

// `origin` is where the buffer starts in the history.
void Cluster::record(const Wave& wave, Event event, History& history, int64_t offset, int64_t bytes, int64_t origin,
                     bool starts_undefined, bool repeats_value) {
  const auto unordered = [&](const Event& earlier) -> Mask {
    const bool in_step = is_collective(event) && is_collective(earlier) && earlier.wave == event.wave;
    return in_step ? 0 : ordering_.unordered(earlier, wave.clocks, event.lanes);
  };
  const int64_t end = offset + bytes;
  for (int64_t start = offset & -kLineBytes; start < end; start += kLineBytes) {
    Line& line = history.line(start);
    const auto below = [&](int64_t byte) { return (1U << std::clamp<int64_t>(byte - start, 0, kLineBytes)) - 1; };
    const auto first_of = [&](unsigned some_bytes) { return start + std::countr_zero(some_bytes) - origin; };
    event.bytes = below(end) & ~below(offset);

    for (const Event& write : line.writes) {
      const unsigned common = write.bytes & event.bytes;
      // Threads that run one line of the kernel and store one value need no order.
      if (common == 0 || (repeats_value && on_one_line(*write.stmt, *event.stmt))) continue;
      if (const Mask lanes = unordered(write)) report_race(wave, event, write, lanes, first_of(common));
      if (!event.writes || (event.is_atomic && !event.may_find_undefined))
        check_source(wave, event, write, first_of(common));
    }
    const bool overwrites = event.writes && !event.is_atomic;
    if (event.writes || line.has_atomics) {
      for (const Event& other : line.reads) {
        const unsigned common = other.bytes & event.bytes;
        if (common == 0 || (!overwrites && other.is_atomic == event.is_atomic)) continue;
        if (const Mask lanes = unordered(other)) report_race(wave, event, other, lanes, first_of(common));
      }
    }
    if (overwrites) {
      line.add_write(event);
      continue;
    }
    if (event.may_find_undefined) {
      // The bytes now belong to this buffer, whichever had them before.
      for (Event& write : line.writes) write.bytes &= write.buffer == event.buffer ? 0xFFFF : ~event.bytes;
      line.written |= event.bytes;
    }
    if (const unsigned missing = event.bytes & ~line.written; starts_undefined && missing != 0) {
      fault(wave, "unwritten memory: {} reaches byte {} of {}, and no write to it is ordered before", describe(event),
            first_of(missing), buffer_name(event.buffer));
    }
    line.add_read(event, [&](const Event& earlier) { return unordered(earlier) == 0; });
  }
}

// A read is ordered after the write whose bytes it gets. That may still not be enough.
void Cluster::check_source(const Wave& wave, const Event& read, const Event& write, int64_t byte) const {
  const auto origin = [&] { return format("{} at {}", describe(write), line_name(write.stmt->where)); };
  if (read.buffer != write.buffer && read.buffer != nullptr && write.buffer != nullptr) {
    fault(wave, "overwritten memory: {} reaches byte {} of {}, which holds part of {} since {}", describe(read), byte,
          buffer_name(read.buffer), buffer_name(write.buffer), origin());
  }
  if (!uses_async_proxy(read) || (read.buffer != nullptr && read.buffer->scope == Scope::Global)) return;
  if (write.opcode == Opcode::BulkLoad) {
    if (read.opcode == Opcode::WarpgroupMma && read.swizzle != write.swizzle) {
      fault(wave, "wrong descriptor: {} assumes a swizzle of {} bytes in {}, but {} used one of {}", describe(read),
            read.swizzle, buffer_name(read.buffer), origin(), write.swizzle);
    }
  } else if (!is_fenced(wave, read, write)) {
    fault(wave, "missing {}: {} reaches byte {} of {} after {}. The writer must fence, and then synchronise",
          name_of(Opcode::AsyncProxyFence), describe(read), byte, buffer_name(read.buffer), origin());
  }
}

bool Cluster::is_fenced(const Wave& wave, const Event& read, const Event& write) const {
  for (const int lane : LanesOf{write.lanes}) {
    const std::vector<ProxyFence>& fences = waves_[write.wave].threads[lane].proxy_fences;
    const auto first_after = std::ranges::partition_point(fences, [&](const ProxyFence& fence) {
      return write.is_asynchronous() ? fence.copies_finished < write.time : fence.time <= write.time;
    });
    if (first_after == fences.end()) return false;
    const Event fence = {
        .lanes = lane_bit(lane), .cluster = index_, .agent = write.wave, .time = first_after->time, .wave = write.wave};
    if (ordering_.unordered(fence, wave.clocks, read.lanes) != 0) return false;
  }
  return true;
}

void Cluster::report_race(const Wave& wave, const Event& now, Event earlier, Mask lanes, int64_t byte) const {
  earlier.lanes = lanes;
  const std::string alias =
      earlier.buffer == now.buffer ? "" : format(", where the same memory is {}", buffer_name(earlier.buffer));
  fault(wave, "race on byte {} of {}: {} is not ordered after {} at {}{}{}", byte, buffer_name(now.buffer),
        describe(now), describe(earlier), line_name(earlier.stmt->where), alias,
        earlier.is_asynchronous() ? ", which may still be in flight" : "");
}

std::string Cluster::describe(const Event& event) const {
  return format("the {}{} by {}",
                event.is_atomic ? "atomic update"
                : event.writes  ? "write"
                                : "read",
                event.opcode ? format(" ({})", name_of(*event.opcode)) : "",
                launch_.thread_names(event.cluster, event.wave, event.lanes));
}

void Cluster::oblige(int rank, const Event& event) { blocks_[rank].obligations[{event.agent, event.lanes}] = event; }

void Cluster::check_exits() {
  for (int rank = 0; rank < launch_.kernel.cluster; ++rank) {
    if (blocks_[rank].obligations.empty()) continue;
    // The memory lasts as long as any of the block's threads.
    Clock exit;
    for (Wave& wave : waves_) {
      if (wave.rank == rank) ordering_.release(wave.clocks, wave.clocks.all, exit);
    }
    for (const auto& [key, event] : blocks_[rank].obligations) {
      if (ordering_.unordered(event, exit) == 0) continue;
      const std::string block = launch_.block_name(index_, rank);
      if (event.is_asynchronous()) {
        launch_.fault(event.stmt->where, "{} may exit with {} still in flight in {}. Wait for it first", block,
                      describe(event), buffer_name(event.buffer));
      }
      launch_.fault(event.stmt->where,
                    "{} may exit before {} reaches its {}. End with a cluster barrier that orders memory", block,
                    describe(event), buffer_name(event.buffer));
    }
  }
}

}  // namespace tile::sim
