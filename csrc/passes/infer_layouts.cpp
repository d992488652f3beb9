// Products fix the layouts of their accumulators. Those spread through loops and reductions to the fragments beside
// them, and whatever is left takes the layout that suits memory. The first claim on a fragment wins; convert-layouts
// serves the others.
#include <algorithm>
#include <tuple>

#include "passes/memory_access.h"
#include "passes/parallel_loops.h"
#include "passes/passes.h"
#include "passes/products.h"
#include "passes/reductions.h"

namespace tile {
namespace {

bool is_fragment(const Buffer& buffer) { return buffer->scope == Scope::Fragment; }

// Puts index arithmetic back where it is used, so that accesses show how they depend on the loop's variables.
void inline_indices(Block& body) {
  Exprs variables;
  Exprs values;
  walk(body, [&](Stmt& stmt) {
    for_each_expr(stmt, [&](Expr& expr) { expr = substitute(expr, variables, values); });
    if (const auto* let = stmt.as<Let>(); let != nullptr && !let->value->is_data) {
      variables.push_back(let->variable);
      values.push_back(let->value);
    }
  });
}

void check_threads(std::string_view owner, const Layout& layout, const Team& team, Location where) {
  if (layout.size(Axis::Thread) == team.threads) return;
  fail_at(where, "{} is laid out for {} threads, but {} use it here", owner, layout.size(Axis::Thread), team.threads);
}

void check_writes_span_cluster(const Stmt& loop) {
  for (const Access& access : accesses(loop)) {
    if (!access.writes || !is_fragment(access.buffer) || access.buffer->spans_cluster) continue;
    fail_at(loop.where, "the blocks of the cluster share this loop, so {}, which it writes, must span the cluster too",
            access.buffer->name);
  }
}

class Inference {
 public:
  Inference(Kernel& kernel, const Target& target) : kernel_(kernel), target_(target) {
    walk_by_team(kernel, target, [&](Stmt& stmt, const Team& team) { collect(stmt, team); });
  }

  void run() {
    const bool by_rows = !reductions_.empty() || std::ranges::any_of(products_, [&](const auto& product) {
      // Chips that load operands plainly have too little shared memory to exchange a large tile of sums.
      return is_fragment(product.first->a.buffer) ||
             (target_.loads_operands_plainly() && is_read_across(product.first->c));
    });
    for (auto& [gemm, team] : products_) {
      ProductChoice choice = choose_product(*gemm, layout_of(gemm->c), team, by_rows, target_);
      gemm->instruction = choice.instruction;
      layouts_.emplace(gemm->c, std::move(choice.accumulator));
    }
    propagate();
    for (const auto& [gemm, team] : products_) {
      if (!is_fragment(gemm->a.buffer)) continue;
      if (auto wanted = register_operand_layout(*gemm, layouts_.at(gemm->c), target_)) claim(gemm->a.buffer, *wanted);
    }
    do {
      propagate();
    } while (settle_largest_loop() || settle_fragment());
    for (const auto& [fragment, team, where] : fragments_)
      check_threads(fragment->name, layouts_.at(fragment), team, where);

    BufferMap laid_out;
    for (const auto& [fragment, layout] : layouts_) laid_out[fragment] = with_layout(fragment, layout);
    replace_buffers(kernel_.body, laid_out);
  }

 private:
  struct FragmentUse {
    Buffer fragment;
    BoxAccess box;
  };

  struct Mention {
    Buffer fragment;
    Team team;
    Location where;
  };

  struct Loop {
    Parallel* parallel;
    Team team;
    std::vector<FragmentUse> uses;   // writes first
    std::vector<Access> other_uses;  // of fragments, with indices that are no box as they stand
    bool touches_global = false;
    bool spans_cluster = false;
  };

  void collect(Stmt& stmt, const Team& team) {
    if (auto* gemm = stmt.as<Gemm>()) products_.emplace_back(gemm, team);
    if (auto* reduce = stmt.as<Reduce>()) reductions_.push_back(reduce);
    if (auto* parallel = stmt.as<Parallel>()) {
      if (parallel->layout) check_threads("this loop", *parallel->layout, team, stmt.where);
      loops_.push_back(describe(*parallel, team));
      if (loops_.back().spans_cluster && kernel_.cluster > 1) check_writes_span_cluster(stmt);
    }
    for (const Access& access : own_accesses(stmt)) {
      if (!is_fragment(access.buffer)) continue;
      fragments_.push_back({access.buffer, team, stmt.where});
      if (access.buffer->layout) layouts_.emplace(access.buffer, *access.buffer->layout);
    }
  }

  static Loop describe(Parallel& parallel, const Team& team) {
    inline_indices(parallel.body);
    Loop loop{&parallel, team};
    for (const Access& access : accesses(parallel.body)) {
      loop.touches_global |= access.buffer->scope == Scope::Global;
      loop.spans_cluster |= access.buffer->spans_cluster;
      if (!is_fragment(access.buffer)) continue;
      if (std::optional<BoxAccess> box = box_access(parallel, access.indices)) {
        loop.uses.insert(access.writes ? loop.uses.begin() : loop.uses.end(), {access.buffer, *std::move(box)});
      } else {
        loop.other_uses.push_back(access);
      }
    }
    return loop;
  }

  // Whether some loop combines elements from different places in the fragment.
  bool is_read_across(const Buffer& fragment) const {
    return std::ranges::any_of(loops_, [&](const Loop& loop) {
      return std::ranges::any_of(loop.uses, [&](const FragmentUse& use) {
        return use.fragment == fragment && loop.parallel->extents != fragment->constant_shape() &&
               std::ranges::count(loop.uses, fragment, &FragmentUse::fragment) > 1;
      });
    });
  }

  std::optional<Layout> layout_of(const Buffer& fragment) const {
    const auto found = layouts_.find(fragment);
    return found == layouts_.end() ? std::nullopt : std::optional(found->second);
  }

  // A fragment that does not span the cluster is whole in each block, whatever is beside it.
  bool claim(const Buffer& fragment, const Layout& layout) {
    if (fragment->spans_cluster) return layouts_.emplace(fragment, layout).second;
    const std::optional<Layout> own = layout.in_one_block();
    return own && layouts_.emplace(fragment, *own).second;
  }

  // Gives the loop the layout of a fragment that it walks over.
  bool follow_fragment(const Loop& loop) {
    Parallel& parallel = *loop.parallel;
    const auto follows = [&](const Buffer& fragment, const Layout& known, const BoxAccess& box) {
      if (!box.spans(parallel) || fragment->spans_cluster != loop.spans_cluster) return false;
      parallel.layout = known.select(box.inverse(parallel)).corner(parallel.extents);
      return parallel.layout.has_value();
    };
    for (const FragmentUse& use : loop.uses) {
      const std::optional<Layout> known = layout_of(use.fragment);
      if (known && follows(use.fragment, *known, use.box)) return true;
    }
    for (const Access& use : loop.other_uses) {
      const std::optional<Layout> known = layout_of(use.buffer);
      if (!known) continue;
      const SplitAccess split = split_sums(parallel, *known, use.indices);
      const std::optional<BoxAccess> box = box_access(parallel, split.indices);
      if (box && follows(use.buffer, split.layout, *box)) return true;
    }
    return false;
  }

  void propagate() {
    for (bool changed = true; changed;) {
      changed = false;
      for (const Reduce* reduce : reductions_) {
        if (const std::optional<Layout> source = layout_of(reduce->source)) {
          changed |= claim(reduce->destination, source->select(result_dims(*reduce)));
        }
      }
      for (const Loop& loop : loops_) {
        if (!loop.parallel->layout && !follow_fragment(loop)) continue;
        for (const FragmentUse& use : loop.uses) {
          if (layouts_.contains(use.fragment) || !use.box.covers(*loop.parallel, use.fragment)) continue;
          changed |= claim(use.fragment, loop.parallel->layout->select(use.box.dims));
        }
      }
    }
  }

  bool settle_largest_loop() {
    const auto urgency = [](const Loop& loop) {
      return std::tuple(!loop.parallel->layout, element_count(loop.parallel->extents), loop.touches_global);
    };
    const auto loop = std::ranges::max_element(loops_, {}, urgency);
    if (loop == loops_.end() || loop->parallel->layout) return false;
    const int blocks = loop->spans_cluster ? kernel_.cluster : 1;
    loop->parallel->layout = coalesced_layout(*loop->parallel, loop->team, blocks, target_);
    return true;
  }

  bool settle_fragment() {
    for (const auto& [fragment, team, where] : fragments_) {
      if (layouts_.contains(fragment)) continue;
      const std::vector<int> order = order_from(fragment->rank() - 1, fragment->rank());
      const int blocks = fragment->spans_cluster ? kernel_.cluster : 1;
      return claim(fragment, spread(fragment->constant_shape(), order, 1, team.threads, blocks));
    }
    return false;
  }

  Kernel& kernel_;
  const Target& target_;
  std::vector<std::pair<Gemm*, Team>> products_;
  std::vector<const Reduce*> reductions_;
  std::vector<Loop> loops_;
  std::vector<Mention> fragments_;
  std::unordered_map<Buffer, Layout> layouts_;
};

}  // namespace

void infer_layouts(Kernel& kernel, const Target& target) {
  walk(kernel.body, [](Stmt& stmt) {
    const auto* copy = stmt.as<Copy>();
    if (copy != nullptr && (is_fragment(copy->source.buffer) || is_fragment(copy->destination.buffer))) {
      stmt = copy_loop(*copy, stmt.where);
    }
  });
  Inference(kernel, target).run();
}

}  // namespace tile
