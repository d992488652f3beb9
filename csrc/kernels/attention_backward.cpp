// A block owns some keys, sums their gradients in registers and streams past the queries. It works on transposed
// scores, so that they feed the next products from registers. The queries' gradient it adds to a workspace, unless a
// second kernel, whose blocks own queries, sums that in a fixed order.
#include <limits>
#include <numbers>
#include <numeric>

#include "kernels/attention_backward_step.h"
#include "kernels/attention_kernels.h"
#include "kernels/attention_rows.h"
#include "kernels/attention_schedule.h"
#include "kernels/attention_visits.h"

namespace tile {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

class Backward {
 public:
  Backward(Program& program, Arguments& arguments, const AttentionSizes& sizes, const AttentionTensors& tensors,
           const AttentionGradients& gradients, const AttentionHooks& hooks, bool deterministic, const Target& target)
      : program_(program),
        arguments_(arguments),
        sizes_(sizes),
        tensors_(tensors),
        gradients_(gradients),
        hooks_(hooks),
        target_(target),
        config_(choose_backward_config(sizes, GradientOwner::Keys, target)),
        queries_config_(choose_backward_config(sizes, GradientOwner::Queries, target)),
        is_atomic_(!deterministic && adds_atomically(sizes, target)),
        granule_(is_atomic_ ? config_.tile_queries : std::lcm(config_.tile_queries, queries_config_.tile_queries)),
        heads_(arguments.size("workspace_heads", sizes.heads)),
        // Each sequence starts a new granule.
        rows_(arguments.size("workspace_rows", (sizes.all_queries / granule_ + sizes.batch) * granule_, granule_,
                             granule_)),
        statistics_{workspace("lse"), tensors.lse_remainder ? workspace("lse_remainder") : nullptr,
                    workspace("delta")} {}

  void add() {
    if (is_atomic_) {
      d_queries_ = dense_global_buffer("d_queries", Scalar::F32, {heads_, rows_, config_.tile_width});
      program_.workspaces.push_back(d_queries_);
    }
    add_by_query_tile("attention_backward_prepare", &Backward::prepare);
    add_by_keys();
    if (d_queries_) {
      add_by_query_tile("attention_backward_round", &Backward::round_queries);
    } else {
      add_by_queries();
    }
  }

 private:
  // A tile of queries, in the tensors and in the workspaces.
  struct Queries {
    HeadRows rows;
    Expr workspace_row;
    Expr count;  // that are left in the sequence
  };

  Buffer workspace(const char* name) {
    return program_.workspaces.emplace_back(dense_global_buffer(name, Scalar::F32, {heads_, rows_}));
  }

  Queries queries_from(Builder& k, const Sequence& sequence, const Expr& head, const Expr& first) const {
    const Expr start = k.let("start", (sequence.earlier_queries / granule_ + sequence.batch) * granule_,
                             Bounds{0, Arguments::kLargestSize / granule_ * granule_, granule_});
    return {{sequence.queries, head, first}, start + first, sequence.queries.count - first};
  }

  void add_by_query_tile(const char* name, void (Backward::*body)(Builder&, const Queries&) const) {
    const AttentionSchedule schedule(arguments_, {sizes_.batch, sizes_.heads, ceil_div(sizes_.queries, granule_)},
                                     {.threads = 256}, target_);
    schedule.add(program_, name, [&](Builder& k, const AttentionWork& work) {
      const Sequence sequence = locate(k, hooks_, work.batch);
      const Queries queries = queries_from(k, sequence, work.head, first_row(k, work.tile, granule_));
      k.when(queries.count > 0, [&] { (this->*body)(k, queries); });
    });
  }

  void prepare(Builder& k, const Queries& queries) const {
    const Buffer products = fragment_buffer("products", Scalar::F32, {granule_, config_.tile_value_width});
    const Buffer delta = fragment_buffer("delta", Scalar::F32, {granule_});
    k.parallel(products->constant_shape(), [&](const Exprs& at) {
      const auto wide = [&](const Buffer& tensor) {
        return cast(Scalar::F32, load(tensor, queries.rows.at(at[0], at[1])));
      };
      k.store(products, at, wide(tensors_.out) * wide(gradients_.out));
    });
    k.reduce(Op::Add, products, 1, delta);
    k.parallel({granule_}, [&](const Exprs& row) {
      const Exprs from = queries.rows.at(row[0]);
      const Exprs to = {queries.rows.head, queries.workspace_row + row[0]};
      const Expr lse = k.let("lse", load(tensors_.lse, from));
      const Expr weightless = row[0] >= queries.count || equal(lse, -kInfinity);
      k.store(statistics_.lse, to, select(weightless, kInfinity, hooks_.score_mod ? lse : lse * std::numbers::log2e));
      if (tensors_.lse_remainder) k.store(statistics_.lse_remainder, to, load(tensors_.lse_remainder, from));
      k.store(statistics_.delta, to, gradients_.lse ? load(delta, row) - load(gradients_.lse, from) : load(delta, row));
    });
    if (d_queries_) {
      k.fill({d_queries_, {queries.rows.head, queries.workspace_row, 0}, {granule_, config_.tile_width}}, 0);
    }
  }

  void round_queries(Builder& k, const Queries& queries) const {
    k.parallel({granule_, config_.tile_width}, [&](const Exprs& at) {
      k.store(gradients_.q, queries.rows.at(at[0], at[1]),
              load(d_queries_, {queries.rows.head, queries.workspace_row + at[0], at[1]}) * hooks_.scale);
    });
  }

  void load_queries(Builder& k, const Queries& queries, const BackwardStep& step) const {
    queries.rows.copy(k, tensors_.q, step.queries);
    queries.rows.copy(k, gradients_.out, step.d_out);
    for (const auto member : {&QueryStatistics::lse, &QueryStatistics::lse_remainder, &QueryStatistics::delta}) {
      const Buffer& tile = step.statistics.*member;
      if (tile) k.copy({statistics_.*member, {queries.rows.head, queries.workspace_row}, tile->constant_shape()}, tile);
    }
  }

  void load_keys(Builder& k, const HeadRows& rows, const BackwardStep& step) const {
    rows.copy(k, tensors_.k, step.keys);
    rows.copy(k, tensors_.v, step.values);
  }

  static void store(Builder& k, const Buffer& sums, const Expr& factor, const Buffer& tensor, const HeadRows& rows) {
    k.parallel(sums->constant_shape(), [&](const Exprs& at) {
      k.store(tensor, rows.at(at[0], at[1]), factor.defined() ? load(sums, at) * factor : load(sums, at));
    });
  }

  std::string kernel_name(std::string_view owner) const {
    return format("attention_backward_{}_{}_{}", owner, name_of(sizes_.scalar), config_.tile_width);
  }

  // Multiplies the scores' gradient into those of the keys and the queries.
  void spread_gradient(Builder& k, const BackwardStep& step, const Buffer& d_keys, const Queries& queries) const {
    if (!d_queries_) return k.gemm(step.d_scores, step.queries, d_keys, {.async = true});
    const Buffer d_scores = shared_buffer("d_scores", sizes_.scalar, step.d_scores->constant_shape());
    const Buffer share = fragment_buffer("share", Scalar::F32, {config_.tile_queries, config_.tile_width});
    k.copy(step.d_scores, d_scores);
    k.gemm(d_scores, step.keys, share, {.transpose_a = true, .accumulate = false, .async = true});
    k.gemm(step.d_scores, step.queries, d_keys, {.async = true});
    k.await_gemm(share);
    k.parallel(share->constant_shape(), [&](const Exprs& at) {
      k.atomic(Op::Add, d_queries_, {queries.rows.head, queries.workspace_row + at[0], at[1]}, load(share, at));
    });
  }

  void add_by_keys() {
    const int64_t members = sizes_.heads / sizes_.key_heads;
    const VisitPlan plan(program_, arguments_, sizes_, hooks_, Streamed::Queries, config_.tile_keys,
                         config_.tile_queries);
    const Expr group = arguments_.size("group", members);
    const AttentionSchedule schedule(arguments_,
                                     {sizes_.batch, sizes_.key_heads, ceil_div(sizes_.keys, int64_t{config_.tile_keys}),
                                      reversed(cost_trend(hooks_))},
                                     config_, target_);
    schedule.add(program_, kernel_name("keys"), [&](Builder& k, const AttentionWork& work) {
      BackwardStep step(k, sizes_.scalar, config_, hooks_, tensors_.lse_remainder != nullptr, GradientOwner::Keys);
      const Buffer d_keys = fragment_buffer("d_keys", Scalar::F32, step.keys->constant_shape());
      const Buffer d_values = fragment_buffer("d_values", Scalar::F32, step.values->constant_shape());
      const Sequence sequence = locate(k, hooks_, work.batch);
      const Expr first = first_row(k, work.tile, config_.tile_keys);
      const HeadRows own(sequence.keys, work.head, first);
      load_keys(k, own, step);
      k.fill(d_keys, 0);
      k.fill(d_values, 0);
      k.loop(0, group, 1, [&](const Expr& member) {
        const Expr head = k.let("head", work.head * group + member, Bounds{0, Arguments::kLargestSize});
        const Visits visits = plan.of(k, sequence, head, work.tile);
        k.pipelined(0, visits.count, config_.stages, [&](const Expr& index) {
          const Visit visit = visits.at(k, index);
          const Queries queries = queries_from(k, sequence, head, visit.first);
          load_queries(k, queries, step);
          step.differentiate({sequence, head, visit.first, first}, visit.is_partial);
          step.round_weights();
          k.gemm(step.kept_weights, step.d_out, d_values, {.async = true});
          spread_gradient(k, step, d_keys, queries);
          k.await_gemm(d_keys);
        });
      });
      store(k, d_values, hooks_.keeps ? hooks_.kept_factor : Expr(), gradients_.v, own);
      store(k, d_keys, hooks_.scale, gradients_.k, own);
    });
  }

  void add_by_queries() {
    const AttentionConfig& config = queries_config_;
    const VisitPlan plan(program_, arguments_, sizes_, hooks_, Streamed::Keys, config.tile_queries, config.tile_keys);
    const Divisor group = arguments_.divisor("group", sizes_.heads / sizes_.key_heads);
    const AttentionSchedule schedule(
        arguments_,
        {sizes_.batch, sizes_.heads, ceil_div(sizes_.queries, int64_t{config.tile_queries}), cost_trend(hooks_)},
        config, target_);
    schedule.add(program_, kernel_name("queries"), [&](Builder& k, const AttentionWork& work) {
      BackwardStep step(k, sizes_.scalar, config, hooks_, tensors_.lse_remainder != nullptr, GradientOwner::Queries);
      const Buffer d_queries = fragment_buffer("d_queries", Scalar::F32, step.queries->constant_shape());
      const Sequence sequence = locate(k, hooks_, work.batch);
      const Expr first = first_row(k, work.tile, config.tile_queries);
      const Expr key_head = group.divide(k, work.head).first;
      const Queries queries = queries_from(k, sequence, work.head, first);
      k.when(queries.count > 0, [&] {
        const Visits visits = plan.of(k, sequence, work.head, work.tile);
        load_queries(k, queries, step);
        k.fill(d_queries, 0);
        k.pipelined(0, visits.count, config.stages, [&](const Expr& index) {
          const Visit visit = visits.at(k, index);
          load_keys(k, {sequence.keys, key_head, visit.first}, step);
          step.differentiate({sequence, work.head, first, visit.first}, visit.is_partial);
          k.gemm(step.d_scores, step.keys, d_queries);
        });
        store(k, d_queries, hooks_.scale, gradients_.q, queries.rows);
      });
    });
  }

  Program& program_;
  Arguments& arguments_;
  const AttentionSizes& sizes_;
  const AttentionTensors& tensors_;
  const AttentionGradients& gradients_;
  const AttentionHooks& hooks_;
  const Target& target_;
  AttentionConfig config_;  // of the kernel whose blocks own keys
  AttentionConfig queries_config_;
  bool is_atomic_;
  int64_t granule_;  // whole tiles of queries, for either kernel
  Expr heads_;
  Expr rows_;
  QueryStatistics statistics_;
  Buffer d_queries_;  // unscaled sums, if they are added atomically
};

}  // namespace

void add_attention_backward(Program& program, Arguments& arguments, const AttentionSizes& sizes,
                            const AttentionTensors& tensors, const AttentionGradients& gradients,
                            const AttentionHooks& hooks, bool deterministic, const Target& target) {
  Backward(program, arguments, sizes, tensors, gradients, hooks, deterministic, target).add();
}

}  // namespace tile
