// Asynchronous copies between global and shared memory: cp.async and the copy engine.
#include <algorithm>
#include <cstring>

#include "sim/cluster.h"

namespace tile::sim {
namespace {

constexpr int kChunkBytes = 16;
constexpr int kBoxAlignment = 128;

void add_floats(uint8_t* sums, const uint8_t* terms, size_t bytes) {
  std::array<float, kChunkBytes / sizeof(float)> a = {};
  auto b = a;
  std::memcpy(a.data(), sums, bytes);
  std::memcpy(b.data(), terms, bytes);
  std::ranges::transform(a, b, a.begin(), std::plus());
  std::memcpy(sums, a.data(), bytes);
}

}  // namespace

// Sixteen bytes of a box, of which the first `inside` lie inside the tensor.
struct Cluster::BoxChunk {
  int64_t shared = 0;
  int64_t global = 0;
  int64_t inside = 0;
};

// Makes the event part of the queue's open group.
void Cluster::enqueue(Event& event, Queue& queue) {
  if (queue.agent == 0) queue.agent = ordering_.new_agent();
  event.agent = queue.agent;
  event.time = queue.committed + 1;
}

void Cluster::finish_groups(Wave& wave, Mask lanes, Queue& queue, int64_t pending) {
  if (queue.committed - pending <= queue.finished) return;
  queue.finished = static_cast<Time>(queue.committed - pending);
  if (queue.agent != 0) wave.clocks.learn(lanes, queue.agent, queue.finished);
}

void Cluster::copy_async(Wave& wave, const Call& call) {
  const Operand& to = call.inputs[0];
  const Operand& from = call.inputs[1];
  const auto bytes = static_cast<int>(integer(wave, call.inputs[2]));
  if (bytes != 4 && bytes != 8 && bytes != 16) {
    fault(wave, "{} moves 4, 8 or 16 bytes, not {}", name_of(call.opcode), bytes);
  }
  for (const int lane : LanesOf{wave.active}) {
    Event write = event(wave, lane_bit(lane), call, to.buffer, true);
    enqueue(write, wave.threads[lane].copies);
    uint8_t* shared = access(wave, write, {wave.rank, shared_offset(wave, to, lane), bytes, to.buffer_bytes}, bytes);
    oblige(wave.rank, write);
    if (integer(wave, call.inputs[3], lane) == 0) {
      std::memset(shared, 0, bytes);
      continue;
    }
    GlobalArray& array = global_array(wave, from, lane);
    Event read = event(wave, lane_bit(lane), call, array.buffer, false);
    enqueue(read, wave.threads[lane].copies);
    std::memcpy(shared, access(wave, read, array, integer(wave, from, lane) - array.address(), bytes, bytes), bytes);
  }
}

std::vector<Cluster::BoxChunk> Cluster::box_chunks(const Wave& wave, const Call& call, int lane,
                                                   size_t first_coordinate) const {
  const EncodedMap& map = launch_.maps.at(integer(wave, call.inputs[0]));
  const size_t rank = map.box.size();
  const auto issuer = [&] { return format("{} by {}", name_of(call.opcode), who(wave, lane_bit(lane))); };
  Shape origin;
  for (size_t dim = 0; dim < rank; ++dim) origin.push_back(integer(wave, call.inputs[first_coordinate + dim], lane));
  const int64_t start = shared_offset(wave, call.inputs[1], lane);
  const int64_t element = map.byte_strides[0];
  if (start % kBoxAlignment != 0) {
    fault(wave, "misaligned: {} needs a multiple of {} bytes in {}, and has address {}", issuer(), kBoxAlignment,
          buffer_name(call.inputs[1].buffer), start);
  }
  if (origin[0] * element % kChunkBytes != 0) {
    fault(wave, "misaligned: {} starts at element {} of a row of {}, which is not on a multiple of {} bytes", issuer(),
          origin[0], buffer_name(map.array->buffer), kChunkBytes);
  }
  if (call.opcode != Opcode::BulkLoad && std::ranges::min(origin) < 0) {
    fault(wave, "out of bounds: {} starts at coordinate {} of {}, and only loads may start below zero", issuer(),
          std::ranges::min(origin), buffer_name(map.array->buffer));
  }

  std::vector<BoxChunk> chunks;
  for (int64_t first = 0; first < element_count(map.box); first += kChunkBytes / element) {
    BoxChunk chunk = {.shared = swizzled(start + first * element, map.swizzle_bytes), .inside = kChunkBytes};
    int64_t rest = first;
    for (size_t dim = 0; dim < rank; rest /= map.box[dim++]) {
      const int64_t coordinate = origin[dim] + rest % map.box[dim];
      if (coordinate < 0 || coordinate >= map.extents[dim]) {
        chunk.inside = 0;
        break;
      }
      if (dim == 0) chunk.inside = std::min(chunk.inside, (map.extents[0] - coordinate) * element);
      chunk.global = static_cast<int64_t>(chunk.global + static_cast<uint64_t>(coordinate) * map.byte_strides[dim]);
    }
    chunks.push_back(chunk);
  }
  return chunks;
}

void Cluster::bulk_load(Wave& wave, const Call& call, int lane) {
  const std::vector<BoxChunk> chunks = box_chunks(wave, call, lane, 4);
  const EncodedMap& map = launch_.maps[integer(wave, call.inputs[0])];
  const Operand& to = call.inputs[1];
  const Mask multicast = integer(wave, call.inputs[3], lane);
  if ((multicast & ~first_lanes(launch_.kernel.cluster)) != 0) {
    fault(wave, "multicast mask {:#b} names blocks outside a cluster of {}", multicast, launch_.kernel.cluster);
  }
  for (const int rank : LanesOf{multicast != 0 ? multicast : lane_bit(wave.rank)}) {
    Mbarrier& mbarrier = use_mbarrier(wave, lane_bit(lane), call, call.inputs[2], rank);
    Event write = event(wave, lane_bit(lane), call, to.buffer, true);
    write.agent = mbarrier.agent;
    write.time = mbarrier.phases_ended + 1;
    write.swizzle = map.swizzle_bytes;
    Event read = write;
    read.buffer = map.array->buffer;
    read.writes = false;
    for (const BoxChunk& chunk : chunks) {
      uint8_t* shared = access(wave, write, {rank, chunk.shared, kChunkBytes, to.buffer_bytes}, kChunkBytes);
      std::memset(shared, 0, kChunkBytes);
      if (chunk.inside == 0) continue;
      std::memcpy(shared, access(wave, read, *map.array, chunk.global, chunk.inside, kChunkBytes), chunk.inside);
    }
    oblige(rank, write);
    deliver_bytes(wave, lane_bit(lane), mbarrier, static_cast<int64_t>(chunks.size()) * kChunkBytes);
  }
}

void Cluster::bulk_store(Wave& wave, const Call& call, int lane) {
  const std::vector<BoxChunk> chunks = box_chunks(wave, call, lane, 2);
  const EncodedMap& map = launch_.maps[integer(wave, call.inputs[0])];
  const Operand& from = call.inputs[1];
  Event read = event(wave, lane_bit(lane), call, from.buffer, false);
  Event write = event(wave, lane_bit(lane), call, map.array->buffer, true);
  write.is_atomic = call.opcode == Opcode::BulkAdd;
  if (write.is_atomic && map.array->buffer->scalar != Scalar::F32) {
    fault(wave, "{} adds f32, which {} does not hold", name_of(call.opcode), buffer_name(map.array->buffer));
  }
  enqueue(read, wave.threads[lane].bulk_reads);
  enqueue(write, wave.threads[lane].bulk_writes);
  for (const BoxChunk& chunk : chunks) {
    if (chunk.inside == 0) continue;
    const uint8_t* shared = access(wave, read, {wave.rank, chunk.shared, chunk.inside, from.buffer_bytes}, kChunkBytes);
    uint8_t* global =
        access(wave, write, *map.array, chunk.global, chunk.inside, kChunkBytes, write.is_atomic ? nullptr : shared);
    if (write.is_atomic) {
      add_floats(global, shared, chunk.inside);
    } else {
      std::memcpy(global, shared, chunk.inside);
    }
  }
  oblige(wave.rank, read);
}

void Cluster::fence_proxy(Wave& wave) {
  ++wave.clocks.time;
  for (const int lane : LanesOf{wave.active}) {
    Thread& thread = wave.threads[lane];
    thread.proxy_fences.push_back({wave.clocks.time, thread.copies.finished});
  }
}

}  // namespace tile::sim
