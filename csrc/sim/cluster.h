// The blocks of one cluster as they run. Waves take turns, each going on until it has to wait.
//
// An asynchronous operation moves its data when it is issued, but counts as accessing memory until the wait that covers
// it. Any access that could tell this from the latest possible landing is therefore reported as a race.
#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "sim/launch.h"

namespace tile::sim {

// Asynchronous operations that are committed in groups and awaited oldest first.
struct Queue {
  Agent agent = 0;  // none until first used
  Time committed = 0;
  Time finished = 0;
};

struct ProxyFence {
  Time time = 0;
  Time copies_finished = 0;
};

struct Thread {
  Queue copies;
  Queue bulk_reads;   // a bulk store lets go of its source
  Queue bulk_writes;  // before it has written its destination
  std::vector<ProxyFence> proxy_fences;
};

// What warpgroup products need to know of one register of a local buffer.
struct RegisterState {
  const Stmt* product = nullptr;  // the last to use it
  Time group = 0;                 // of that product
  bool awaits_result = false;
  const Stmt* last_use = nullptr;  // of any other kind
  int read_at = 0;                 // in warpgroup fences so far
  int written_at = 0;
};

struct Wave {
  struct Branch {
    Mask entered = 0;
    Mask taken = 0;
  };

  int rank = 0;   // of its block in the cluster
  int index = 0;  // in its block
  WaveClocks clocks;
  std::vector<Word> registers;
  std::vector<Thread> threads;

  size_t next_step = 0;
  Mask active = 0;
  std::vector<Branch> branches;
  Mask satisfied = 0;  // the lanes that a blocked instruction is done with
  bool at_barrier = false;

  Queue products;
  std::vector<RegisterState> register_states;
  int warpgroup_fences = 0;
  size_t warpgroup_calls = 0;
  int register_count = 0;
};

struct Barrier {
  Agent agent = 0;  // counts how often it has opened
  Time openings = 0;
  int64_t expected = 0;
  int64_t arrived = 0;
  std::vector<Wave*> waiting;
  Clock clock;
};

struct Mbarrier {
  Event init;
  int64_t offset = 0;
  bool fenced = false;
  Agent agent = 0;  // counts its phases
  Time phases_ended = 0;
  std::vector<Event> waits;  // that have passed during this phase
  int64_t count = 0;
  int64_t arrivals = 0;
  int64_t expected_bytes = 0;
  int64_t received_bytes = 0;
  Clock current;  // of this phase's arrivals and copies
  Clock ended;
};

// An instruction that the four waves of a warpgroup must all run, alike.
struct WarpgroupCall {
  const Stmt* stmt = nullptr;
  std::array<Word, 3> operands = {};
};

struct ThreadBlock {
  static constexpr int kBarriers = 16;

  std::vector<uint8_t> shared;
  History history;
  std::array<Barrier, kBarriers> barriers;
  std::map<int64_t, Mbarrier> mbarriers;  // by offset
  // Uses of the shared memory that must be over before the block exits: the last by each agent and set of lanes.
  std::map<std::pair<Agent, Mask>, Event> obligations;
  std::vector<std::vector<WarpgroupCall>> warpgroup_calls;
  int spare_registers = 0;
};

// Bytes of a buffer, and where it lies in the block's shared memory.
struct SharedRange {
  int rank = 0;
  int64_t offset = 0;
  int64_t bytes = 0;
  int64_t buffer_bytes = 0;
};

// Where shared memory keeps a byte under a swizzle of 32, 64 or 128 bytes, or 0 for none.
constexpr int64_t swizzled(int64_t offset, int width) {
  return width == 0 ? offset : offset ^ (offset >> 3 & (width - 16));
}

class Cluster {
 public:
  Cluster(Launch& launch, int64_t index);

  // Until every wave has exited, which gives true, or has reached a grid barrier.
  bool run();
  void pass_grid_barrier();
  [[noreturn]] void report_deadlock() const;

 private:
  // interpreter.cpp
  void start(Wave& wave, int number);
  bool advance(Wave& wave);
  void check_overflow(const Wave& wave, const Step& step) const;
  void check_bounds(const Wave& wave, const Step& step) const;
  bool call(Wave& wave, const Call& call);  // false if the wave has to wait
  void require_whole_wave(const Wave& wave, std::string_view what, bool every_lane = false) const;
  void require_members(const Wave& wave, const Call& call, size_t position) const;
  Mask members(const Wave& wave, const Operand& operand, int lane) const;
  int peer_rank(const Wave& wave, const Operand& rank, int lane) const;
  std::string waiting_for(const Wave& wave) const;
  void write_message(const Wave& wave, const Call& call) const;

  // memory.cpp
  Event event(const Wave& wave, Mask lanes, const BufferNode* buffer, bool writes) const;
  Event event(const Wave& wave, Mask lanes, const Call& call, const BufferNode* buffer, bool writes) const;
  void transfer(Wave& wave, const Transfer& transfer, bool stores);
  void transfer_local(Wave& wave, const Transfer& transfer, Mask lanes, bool stores);
  void update_atomically(Wave& wave, const Transfer& transfer, int lane, uint8_t* memory);
  void access_peer(Wave& wave, const Call& call);
  int64_t shared_offset(const Wave& wave, const Operand& address, int lane) const;
  GlobalArray& global_array(const Wave& wave, const Operand& address, int lane) const;
  // These check an access, record it and return its memory. A plain store passes the bytes it is about to write.
  uint8_t* access(const Wave& wave, const Event& event, SharedRange range, int alignment,
                  const uint8_t* stored = nullptr);
  uint8_t* access(const Wave& wave, const Event& event, GlobalArray& array, int64_t offset, int64_t bytes,
                  int alignment, const uint8_t* stored = nullptr);
  void record(const Wave& wave, Event event, History& history, int64_t offset, int64_t bytes, int64_t origin,
              bool starts_undefined, bool repeats_value);
  void check_source(const Wave& wave, const Event& read, const Event& write, int64_t byte) const;
  bool is_fenced(const Wave& wave, const Event& read, const Event& write) const;
  [[noreturn]] void report_race(const Wave& wave, const Event& now, Event earlier, Mask lanes, int64_t byte) const;
  std::string describe(const Event& event) const;
  void oblige(int rank, const Event& event);
  void check_exits();

  // barriers.cpp
  void wave_barrier(Wave& wave, const Call& call);
  void block_barrier(Wave& wave, const Call& call);
  void cluster_barrier(Wave& wave, const Call& call);
  void grid_barrier(Wave& wave);
  bool arrive(Wave& wave, Barrier& barrier, bool orders_memory, bool waits = true);
  void signal(Wave& wave, const Call& call);
  bool await_signal(Wave& wave, const Call& call);

  // mbarriers.cpp
  void init_mbarrier(Wave& wave, const Call& call);
  void fence_mbarrier_inits(const Wave& wave);
  void publish_mbarrier_inits();
  Mbarrier& use_mbarrier(const Wave& wave, Mask lanes, const Call& call, const Operand& address, int rank);
  void arrive_at_mbarrier(Wave& wave, const Call& call);
  void deliver_bytes(Wave& wave, Mask lanes, Mbarrier& mbarrier, int64_t bytes);
  void try_to_end_phase(const Wave& wave, Mask lanes, Mbarrier& mbarrier);
  bool await_mbarrier(Wave& wave, const Call& call);
  static std::string describe(const Mbarrier& mbarrier);

  // copies.cpp
  void enqueue(Event& event, Queue& queue);
  static void finish_groups(Wave& wave, Mask lanes, Queue& queue, int64_t pending);
  void copy_async(Wave& wave, const Call& call);
  void bulk_load(Wave& wave, const Call& call, int lane);
  void bulk_store(Wave& wave, const Call& call, int lane);
  struct BoxChunk;
  std::vector<BoxChunk> box_chunks(const Wave& wave, const Call& call, int lane, size_t first_coordinate) const;
  static void fence_proxy(Wave& wave);

  // matrices.cpp
  void shuffle(Wave& wave, const Call& call);
  void ballot(Wave& wave, const Call& call);
  void move_matrices(Wave& wave, const Call& call);
  void multiply(Wave& wave, const Call& call);
  void join_warpgroup(Wave& wave, const Call& call, std::array<Word, 3> operands = {});
  void check_warpgroups() const;
  void multiply_in_warpgroup(Wave& wave, const Call& call);
  struct Matrix;
  Matrix read_through_descriptor(Wave& wave, const Call& call, const Operand& descriptor, bool mn_major, int first,
                                 int count);
  void await_products(Wave& wave, const Call& call);
  void claim_register(Wave& wave, Register number, bool as_accumulator);
  void use_register(Wave& wave, Register number, bool writes);
  std::string register_name(Register number) const;
  int entry_registers() const;
  bool set_registers(Wave& wave, const Call& call);

  const Word* read(const Wave& wave, Register number) const {
    if (number < 0) return &code_.constants[static_cast<size_t>(-1 - number) * lanes_];
    return &wave.registers[static_cast<size_t>(number) * lanes_];
  }
  Word* write(Wave& wave, Register number) const { return &wave.registers[static_cast<size_t>(number) * lanes_]; }
  int64_t integer(const Wave& wave, const Operand& operand, int lane = 0) const {
    return static_cast<int64_t>(read(wave, operand.registers[0])[lane]);
  }
  bool has_exited(const Wave& wave) const { return wave.next_step == code_.steps.size(); }
  const Stmt* statement(const Wave& wave) const { return code_.steps[wave.next_step].stmt; }
  std::string who(const Wave& wave, Mask lanes) const {
    return launch_.thread_names(index_, static_cast<int>(wave.clocks.agent), lanes);
  }

  // At the statement that the wave is running.
  template <class... Args>
  [[noreturn]] void fault(const Wave& wave, FormatString<Args...> pattern, const Args&... args) const {
    launch_.fault(statement(wave)->where, "{}", format(pattern, args...));
  }

  Launch& launch_;
  const Bytecode& code_;
  int64_t index_;
  int lanes_;
  Ordering ordering_;
  Agent predecessor_;  // reaches time 1 when the kernel before this one has ended
  std::vector<ThreadBlock> blocks_;
  std::vector<Wave> waves_;
  Barrier cluster_barrier_;
  Barrier grid_barrier_;
  std::map<const uint8_t*, SignalRecord> releases_;  // by atomics on shared memory
};

}  // namespace tile::sim
