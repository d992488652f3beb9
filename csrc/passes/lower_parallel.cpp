// Each thread runs the body once for each of its registers in the loop's layout, a run of them at a time.
#include <algorithm>
#include <numeric>

#include "passes/memory_access.h"
#include "passes/parallel_loops.h"
#include "passes/tile_lowering.h"

namespace tile {
namespace {

constexpr int64_t kLongestRun = 16;
// Loops over memory alone stay rolled beyond this many runs, which is enough to hide their latency.
constexpr int64_t kMostUnrolled = 8;

bool is_fragment(const Access& access) { return access.buffer->scope == Scope::Fragment; }

struct FragmentAccess {
  Buffer fragment;
  Exprs indices;
  std::vector<int64_t> registers;  // by register of the loop
};

// Whether each run of the loop's registers maps to evenly spaced ones of the fragment.
bool is_evenly_spaced(const std::vector<int64_t>& registers, int64_t run) {
  for (size_t i = 0; i < registers.size(); ++i) {
    if (i % run >= 2 && registers[i] - registers[i - 1] != registers[i - 1] - registers[i - 2]) return false;
  }
  return true;
}

// Registers run along the dimension that is contiguous in the memory the loop touches, where the layout has a choice.
Layout ordered_for_memory(const Parallel& loop, const std::vector<Access>& touched) {
  for (const Access& access : touched) {
    if (is_fragment(access) || access.buffer->scope == Scope::Local || access.indices.empty()) continue;
    const std::optional<BoxAccess> box = box_access(loop, access.indices);
    const int rank = access.buffer->rank();
    const std::optional<int> index = box ? contiguous_dim(access.buffer, order_from(0, rank)) : std::nullopt;
    if (index && box->dims[*index] != Digit::kReplica) return loop.layout->running_along(box->dims[*index]);
  }
  return *loop.layout;
}

class ParallelLowering {
 public:
  ParallelLowering(const TileLowering& context, Parallel loop)
      : context_(context),
        loop_(std::move(loop)),
        touched_(accesses(loop_.body)),
        layout_(ordered_for_memory(loop_, touched_)),
        run_(layout_.run(Axis::Register)),
        origin_(context.thread_coordinates(layout_, context.team.thread())) {
    run_.extent = std::gcd(run_.extent, kLongestRun);
    for (const Access& access : touched_) {
      if (!is_fragment(access)) continue;
      auto registers = fragment_registers(loop_, layout_, *access.buffer->layout, access.indices);
      if (!registers && is_whole_in_each_thread(access.buffer)) continue;
      ensure(registers.has_value(), "convert-layouts leaves each thread the elements it needs");
      while (!is_evenly_spaced(*registers, run_.extent)) run_.extent /= 2;
      fragments_.push_back({access.buffer, access.indices, *std::move(registers)});
    }
  }

  void run() {
    // Only the first replica stores to memory, and the others need not run unless they have registers to fill.
    const Expr first_in_block = equal(layout_.replica(Axis::Thread, context_.team.thread()), 0);
    const Expr first_block = equal(layout_.replica(Axis::Block, cluster_rank(context_.kernel.cluster)), 0);
    const bool all_run = std::ranges::any_of(touched_, [](const Access& a) { return is_fragment(a) && a.writes; });
    walk(loop_.body, [&](Stmt& stmt) {
      auto* store = stmt.as<Store>();
      if (store == nullptr || (store->buffer->scope != Scope::Global && store->buffer->scope != Scope::Shared)) return;
      if (all_run) store->mask = store->mask && first_in_block;
      if (store->buffer->scope == Scope::Global) store->mask = store->mask && first_block;
    });
    Builder& b = context_.b;
    const int64_t runs = layout_.size(Axis::Register) / run_.extent;
    const int64_t unrolled = fragments_.empty() && runs > kMostUnrolled ? std::gcd(runs, kMostUnrolled) : runs;
    const auto emit_from = [&](const Expr& first) {
      for (int64_t i = 0; i < unrolled; ++i) emit_run((first + i) * run_.extent);
    };
    b.when(all_run ? Expr(true) : first_in_block, [&] {
      if (unrolled == runs) {
        emit_from(0);
      } else {
        b.loop(0, runs, unrolled, emit_from);
      }
    });
  }

 private:
  void emit_run(const Expr& first_register) {
    Builder& b = context_.b;
    b.vectorized(run_.extent, [&](const Expr& lane) {
      Exprs point = plus(origin_, layout_.coordinates(Axis::Register, first_register));
      Expr inside = true;
      for (int dim = 0; dim < layout_.rank(); ++dim) {
        if (dim == run_.dim) point[dim] = point[dim] + lane;
        inside = inside && point[dim] < loop_.extents[dim];
      }
      const Block body = fragments_.empty() ? loop_.body : in_registers(*as_integer(first_register), lane);
      b.when(inside, [&] { b.append(instantiate(body, loop_.variables, point)); });
    });
  }

  // The body with fragments' elements replaced by the registers of one run. Reads whose register is known only at run
  // time are left for later.
  Block in_registers(int64_t first, const Expr& lane) const {
    const auto register_index = [&](const Buffer& fragment, const Exprs& indices) {
      const auto access = std::ranges::find_if(fragments_, [&](const FragmentAccess& a) {
        return a.fragment == fragment && std::ranges::equal(a.indices, indices, same);
      });
      if (access == fragments_.end()) return Expr();
      const std::vector<int64_t>& registers = access->registers;
      return run_.extent == 1 ? Expr(registers[first])
                              : lane * (registers[first + 1] - registers[first]) + registers[first];
    };
    Block body = loop_.body;
    transform(body, [&](const Expr& node) {
      if (node->op != Op::Load || node->buffer->scope != Scope::Fragment) return node;
      const Expr index = register_index(node->buffer, Exprs(node->args.begin() + 1, node->args.end()));
      return index.defined() ? load(context_.registers.of(node->buffer), {index}, node->args[0]) : node;
    });
    walk(body, [&](Stmt& stmt) {
      auto* store = stmt.as<Store>();
      if (store == nullptr || store->buffer->scope != Scope::Fragment) return;
      store->indices = {register_index(store->buffer, store->indices)};
      store->buffer = context_.registers.of(store->buffer);
    });
    return body;
  }

  const TileLowering& context_;
  Parallel loop_;
  std::vector<Access> touched_;
  Layout layout_;
  Digit run_;
  Exprs origin_;
  std::vector<FragmentAccess> fragments_;
};

}  // namespace

void lower_parallel(const TileLowering& context, Parallel loop) {
  // Stores that a matrix store can make are gathered in registers, and made after the loop.
  struct Gathered {
    Buffer fragment;
    Buffer shared;
    Exprs origin;
    std::vector<int> dims;
  };
  std::vector<Gathered> gathered;
  const std::vector<Access> touched = accesses(loop.body);
  for (Stmt& stmt : loop.body) {
    auto* store = stmt.as<Store>();
    if (store == nullptr || store->buffer->scope != Scope::Shared) continue;
    if (store->may_defer || !is_constant(store->mask, 1)) continue;
    const std::optional<BoxAccess> box = box_access(loop, store->indices);
    if (!box || std::ranges::count(touched, store->buffer, &Access::buffer) != 1) continue;
    const std::vector<int> dims = box->inverse(loop);
    if (!can_move_matrices(context, Direction::Store, *loop.layout, store->buffer, box->origin, dims)) continue;
    const Buffer fragment = with_layout(fragment_buffer("outgoing", store->buffer->scalar, loop.extents), *loop.layout);
    gathered.push_back({fragment, store->buffer, box->origin, dims});
    store->buffer = fragment;
    store->indices = loop.variables;
  }
  ParallelLowering(context, std::move(loop)).run();
  for (const Gathered& g : gathered) move_matrices(context, Direction::Store, g.fragment, g.shared, g.origin, g.dims);
}

}  // namespace tile
