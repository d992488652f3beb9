// Attention over a cache of pages. A first kernel checks the lengths and page numbers, appends the new tokens, and
// cuts the sequences into pieces by their lengths, which only the device knows.
#include <algorithm>
#include <limits>
#include <numeric>

#include "kernels/attention_decode.h"
#include "kernels/attention_operands.h"

namespace tile {
namespace {

using enum AttentionProblem::Role;

constexpr int kThreads = 256;
constexpr Bounds kLength = {0, kLongestSequence};
constexpr Bounds kNatural = {0, Arguments::kLargestSize};
// Reads there give zeros, and writes are dropped.
constexpr int kNoPage = -1;

Expr wide(const Expr& x) { return cast(Scalar::I64, x); }

// The keys or the values.
struct CacheHalf {
  std::string name;  // of the operator's argument
  Buffer pages;      // [page, head, row, column]
  Buffer fresh;      // optional: [batch, head, token, column]
  BroadcastTensor scale;

  Expr scale_of(const Expr& head) const { return cast(Scalar::F32, scale({head})); }
};

// Whatever the table and the lengths say, sequences lie within the table and pages within the cache.
class PagedCache {
 public:
  PagedCache(AttentionBuilder& attention, const Band& band)
      : attention_(attention),
        band_(band),
        op_(attention.problem.has(kV) ? "tile::paged_attention: " : "tile::mla_decode: "),
        pages_(attention.arguments.size("pages", attention.problem.pages)),
        page_size_(attention.arguments.divisor("page_size", attention.problem.page_size)),
        table_(attention.broadcast(kPageTable, {attention.batch, attention.keys.longest / page_size_.value})),
        lengths_(attention.broadcast(kLengths, {attention.batch})),
        keys(half(attention.problem.has(kV) ? "k" : "kv", kK, kNewK, kKeyScale)),
        values(half("v", kV, kNewV, kValueScale)) {}

  Expr appended() const { return keys.fresh ? attention_.queries.longest : Expr(0); }

  // With the new tokens.
  Expr length(Builder& b, const Expr& batch) const {
    const Expr held = minimum(maximum(wide(lengths_({batch})), 0), wide(attention_.keys.longest));
    return b.let("length", minimum(cast(Scalar::I32, held) + appended(), attention_.keys.longest), kLength);
  }

  // No query sees a key before this one.
  Expr first_seen(const Expr& length) const {
    if (!band_.before.defined()) return 0;
    return maximum(length - attention_.queries.longest - minimum(band_.before, kLongestSequence), 0);
  }

  // The page and the row of a token, if `is_wanted`.
  std::pair<Expr, Expr> find(Builder& b, const Expr& batch, const Expr& token, const Expr& is_wanted) const {
    const auto [column, row] = page_size_.divide(b, token);
    const Expr entry = b.let("entry", table_({batch, column}));
    const Expr page = select(is_wanted && is_page(entry), cast(Scalar::I32, entry), kNoPage);
    return {b.let("page", page, Bounds{kNoPage, Arguments::kLargestSize}), row};
  }

  void check(Builder& b, const Expr& batch) const {
    const Expr given = b.let("given", wide(lengths_({batch})));
    const Expr room = attention_.keys.longest - appended();
    b.parallel({1}, [&](const Exprs&) {
      b.when(given < 0 || given > wide(room), [&] {
        b.message(Opcode::Abort,
                  {op_ + "cache_seqlens gives sequence ", " a length of ", ", but block_table has room for 0 to ",
                   " tokens beside the ", " new ones"},
                  {batch, given, room, appended()});
      });
    });
    const Expr tokens = length(b, batch);
    const Expr end = b.let("end", ceil_div(tokens, page_size_.value));
    const Expr begin = b.let("begin", select(equal(tokens, 0), 0, first_seen(tokens) / page_size_.value));
    each_of(b, begin, end, [&](const Expr& column) {
      const Expr entry = b.let("entry", table_({batch, column}));
      b.when(!is_page(entry), [&] {
        b.message(Opcode::Abort, {op_ + "block_table[", ", ", "] is ", ", but the cache has ", " pages"},
                  {batch, column, entry, pages_});
      });
    });
    for (const CacheHalf* half : {&keys, &values}) {
      if (half->scale.buffer) check_scale(b, *half);
    }
  }

  void append(Builder& b, const Expr& batch, const Expr& token) const {
    constexpr int64_t kHeadsAtOnce = 8;
    const Expr position = b.let("position", wide(lengths_({batch})) + wide(token));
    const Expr fits = position >= wide(token) && position < wide(attention_.keys.longest);
    const Expr index = b.let("index", select(fits, cast(Scalar::I32, position), 0), kLength);
    const auto [page, row] = find(b, batch, index, fits);
    b.loop(0, attention_.keys.heads, kHeadsAtOnce, [&](const Expr& first) {
      for (const CacheHalf* half : {&keys, &values}) {
        if (!half->fresh) continue;
        b.parallel({kHeadsAtOnce, half->pages->shape[3]->integer}, [&](const Exprs& at) {
          const Expr head = first + at[0];
          const Expr value = load(half->fresh, {batch, head, token, at[1]});
          b.store(half->pages, {page, head, row, at[1]},
                  half->scale.buffer ? cast(Scalar::F32, value) / half->scale_of(head) : value);
        });
      }
    });
  }

  // Runs `body` for each number from `begin` to `end`, in parallel.
  static void each_of(Builder& b, const Expr& begin, const Expr& end, Builder::LoopBody body) {
    b.loop(begin, end, kThreads, [&](const Expr& first) {
      b.parallel({kThreads}, [&](const Exprs& at) { b.when(first + at[0] < end, [&] { body(first + at[0]); }); });
    });
  }

 private:
  CacheHalf half(std::string name, AttentionProblem::Role pages, AttentionProblem::Role fresh,
                 AttentionProblem::Role scale) const {
    const Expr& heads = attention_.keys.heads;
    return {std::move(name), attention_.rows(pages, {pages_, heads, page_size_.value}),
            attention_.rows(fresh, {attention_.batch, heads, attention_.queries.longest}),
            attention_.broadcast(scale, {heads})};
  }

  Expr is_page(const Expr& entry) const { return entry >= 0 && entry < cast(entry->type.scalar, pages_); }

  void check_scale(Builder& b, const CacheHalf& half) const {
    using Limits = std::numeric_limits<float>;
    each_of(b, 0, attention_.keys.heads, [&](const Expr& head) {
      const Expr scale = b.let("scale", half.scale_of(head));
      b.when(!(scale >= Limits::min() && scale <= Limits::max()), [&] {
        b.message(Opcode::Abort, {op_ + half.name + "_scale is ", " for head ", ", but must be positive and finite"},
                  {scale, head});
      });
    });
  }

  AttentionBuilder& attention_;
  Band band_;
  std::string op_;
  Expr pages_;
  Divisor page_size_;
  BroadcastTensor table_;
  BroadcastTensor lengths_;

 public:
  CacheHalf keys;
  CacheHalf values;
};

// Shares out as many slots as the chip can work on at once, in proportion to the sequences' lengths, and cuts each
// into as many pieces as it got. The first pieces of all sequences are numbered first, and the others by their slots.
class PiecePlan {
 public:
  PiecePlan(AttentionBuilder& attention, const PagedCache& cache, const DecodeConfig& config)
      : cache_(cache), config_(config), batch_(attention.batch) {
    // Each sequence's block reads all the lengths.
    constexpr int64_t kMostSequences = 1024;
    const AttentionSizes& sizes = attention.problem.sizes;
    const int64_t slots =
        std::min(config.blocks / blocks_per_piece(sizes, config), sizes.batch * (sizes.keys / config.fewest_keys));
    const bool may_cut = slots > 1 && sizes.keys >= 2 * config.fewest_keys && sizes.batch <= kMostSequences;
    pieces.slots = may_cut ? slots : 0;
    pieces.most = sizes.batch + pieces.slots;
    slots_ = attention.arguments.size("planned_slots", pieces.slots, 0);
    cuts_ = dense_global_buffer("cuts", Scalar::I32, {batch_, 2});
    owners_ = dense_global_buffer("slot_owners", Scalar::I32, {slots_, 2});
    attention.program.workspaces.insert(attention.program.workspaces.end(), {cuts_, owners_});
    pieces.of = [cuts = cuts_](Builder& b, const Expr& batch) {
      return KeyPieces::Cut{b.let("pieces", load(cuts, {batch, 0}), Bounds{1, kLongestSequence}),
                            b.let("first_slot", load(cuts, {batch, 1}), kLength)};
    };
    pieces.at = [owners = owners_, batch = batch_](Builder& b, const Expr& number) {
      const Expr is_first = number < batch;
      const Expr index = b.let("index", load(owners, {number - batch, 1}), kLength);
      return KeyPieces::Piece{is_first || index > 0,
                              b.let("batch", select(is_first, number, load(owners, {number - batch, 0})), kNatural),
                              index};
    };
  }

  void cut(Builder& b, const Expr& batch) const {
    const Buffer terms = fragment_buffer("terms", Scalar::I64, {2, kThreads});
    const Buffer sums = fragment_buffer("sums", Scalar::I64, {2});
    b.fill(terms, 0);
    b.loop(0, select(slots_ > 0, batch_, 0), kThreads, [&](const Expr& first) {
      b.parallel({2, kThreads}, [&](const Exprs& at) {
        const Expr other = first + at[1];
        const Expr counts = other < select(equal(at[0], 0), batch, batch_);
        b.store(terms, at, load(terms, at) + select(counts, cost(keys_read(b, other)), 0));
      });
    });
    b.reduce(Op::Add, terms, 1, sums);
    const Expr before = b.let("before", load(sums, {0}));
    const Expr all = b.let("all", maximum(load(sums, {1}), 1));
    const auto slots_for = [&](const Expr& work) {
      return b.let("slots", cast(Scalar::I32, work * wide(slots_) / all), kLength);
    };
    const Expr keys = b.let("keys", keys_read(b, batch));
    const Expr first_slot = slots_for(before);
    const Expr count = b.let("count", maximum(minimum(slots_for(cost(keys)), keys / config_.fewest_keys), 1));
    b.parallel({2},
               [&](const Exprs& at) { b.store(cuts_, {batch, at[0]}, select(equal(at[0], 0), count, first_slot)); });
    PagedCache::each_of(b, first_slot, slots_for(before + cost(keys)), [&](const Expr& slot) {
      b.store(owners_, {slot, 0}, batch);
      b.store(owners_, {slot, 1}, select(slot - first_slot < count, slot - first_slot, 0));
    });
  }

  KeyPieces pieces;

 private:
  Expr keys_read(Builder& b, const Expr& batch) const {
    const Expr length = cache_.length(b, batch);
    return length - cache_.first_seen(length);
  }
  Expr cost(const Expr& keys) const { return wide(keys + config_.tile_keys); }

  const PagedCache& cache_;
  const DecodeConfig& config_;
  Expr batch_;
  Expr slots_;
  Buffer cuts_;    // by sequence: its count of pieces, and its first slot
  Buffer owners_;  // by slot: the sequence and the piece, or zero for a first piece or none
};

// Reads one head of one sequence. Rows past its end may hold NaN, which even a weight of zero would pass on, so they
// are never read: a run of rows that the end cuts short is moved back until it ends there.
class PageReader {
 public:
  PageReader(const PagedCache& cache, const Sequence& sequence, Expr head, int64_t run)
      : cache_(cache), batch_(sequence.batch), length_(sequence.keys.count), head_(std::move(head)), run_(run) {}

  void load(Builder& b, const Buffer& pages, const Expr& first_key, const Buffer& tile) const {
    const Shape shape = tile->constant_shape();
    const Buffer stored = pages->scalar == tile->scalar ? tile : shared_buffer("stored", pages->scalar, shape);
    if (run_ == 1) {
      b.parallel(shape, [&](const Exprs& at) {
        const auto [page, row] = find(b, first_key + at[0]);
        b.store(stored, at, tile::load(pages, {page, head_, row, at[1]}));
      });
    } else {
      for (int64_t start = 0; start < shape[0]; start += run_) {
        const auto [page, row] = find(b, first_key + start);
        const Expr overhang = minimum(maximum(first_key + start + run_ - length_, 0), run_);
        b.copy({pages, {page, head_, row - overhang, 0}, {run_, shape[1]}}, {stored, {start, 0}, {run_, shape[1]}});
      }
    }
    if (stored != tile) b.copy(stored, tile);
  }

  // The key that lies where `key` would have. Those that the last run repeats are past the end.
  Expr key_at(const Expr& key) const {
    if (run_ == 1) return key;
    const Expr last_run = length_ / run_ * run_;
    const Expr moved = key - (last_run + run_ - length_);
    return select(key < last_run, key, select(moved < last_run, length_, moved));
  }

 private:
  std::pair<Expr, Expr> find(Builder& b, const Expr& key) const {
    return cache_.find(b, batch_, key, key < length_ && key + run_ > cache_.first_seen(length_));
  }

  const PagedCache& cache_;
  Expr batch_;
  Expr length_;
  Expr head_;
  int64_t run_;  // rows that one copy moves
};

KeyReader read_pages(const PagedCache& cache, int64_t run) {
  return [&cache, run](Builder& k, const Sequence& sequence, const Expr& head, QueryTile& tile, AttentionHooks& hooks) {
    const PageReader reader(cache, sequence, head, run);
    const auto tiles_of = [&](const Buffer& pages) {
      return [=](Builder& b, const Expr& first_key, const Buffer& to) { reader.load(b, pages, first_key, to); };
    };
    tile.load_keys = tiles_of(cache.keys.pages);
    if (cache.values.pages) tile.load_values = tiles_of(cache.values.pages);
    tile.index = [=, index = tile.index](const Expr& row, const Expr& key) { return index(row, reader.key_at(key)); };

    if (cache.keys.scale.buffer) {
      const Expr scale = hooks.scale * cache.keys.scale_of(head);
      hooks.scale = k.let("scale", maximum(scale, std::numeric_limits<float>::min()));
    }
    const CacheHalf& values = cache.values.pages ? cache.values : cache.keys;
    if (!values.scale.buffer) return;
    tile.store = [store = tile.store, scale = k.let("value_scale", values.scale_of(head))](
                     Builder& b, const Expr& row, const Expr& column, const Expr& value) {
      store(b, row, column, value * scale);
    };
  };
}

Kernel prepare(AttentionBuilder& attention, const PagedCache& cache, const PiecePlan& plan) {
  const int64_t tokens = cache.keys.fresh ? attention.problem.sizes.queries : 0;
  Builder b;
  // Each sequence has a block for each new token, and one for its plan.
  const auto [batch, job] = attention.arguments.divisor("jobs", tokens + 1).divide(b, block_index());
  b.when(
      equal(job, 0),
      [&] {
        plan.cut(b, batch);
        cache.check(b, batch);
      },
      [&] {
        if (cache.keys.fresh) cache.append(b, batch, job - 1);
      });
  return {.name = "attention_prepare_pages",
          .grid = {attention.arguments.size("all_jobs", attention.problem.sizes.batch * (tokens + 1)), 1, 1},
          .threads = kThreads,
          .body = b.finish()};
}

}  // namespace

void add_paged_attention(AttentionBuilder& attention) {
  // The copy engine's patterns are this tall.
  constexpr int64_t kShortestRun = 8;
  const AttentionProblem& problem = attention.problem;
  AttentionHooks hooks;
  add_score_hooks(attention, hooks);
  const PagedCache cache(attention, hooks.band);
  hooks.locate = [&](Builder& b, const Expr& batch) {
    const Expr& queries = attention.queries.longest;
    return Sequence{batch, {batch, 0, queries}, {batch, 0, cache.length(b, batch)}, batch * queries};
  };
  const DecodeConfig config = choose_decode_config(
      problem.sizes, {cache.keys.pages->scalar, problem.has(kV), problem.page_size}, attention.target);
  const PiecePlan plan(attention, cache, config);
  attention.program.kernels.push_back(prepare(attention, cache, plan));

  const int64_t run = std::gcd(problem.page_size, config.tile_keys);
  const AttentionTensors tensors = {.q = attention.rows(kQ), .out = attention.rows(kOut), .lse = attention.rows(kLse)};
  add_decode_kernels(attention.program, attention.arguments, problem.sizes, tensors, hooks, config, plan.pieces,
                     read_pages(cache, run >= kShortestRun ? run : 1));
}

}  // namespace tile
