#include "random_programs.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "ir/compose.h"

namespace tile::testing {
namespace {

constexpr int64_t kMostIterations = 6;

class Generator {
 public:
  explicit Generator(uint32_t seed) : random_(seed) {
    // A few extents and types serve the whole program, so that tiles fit each other and are used again.
    const int64_t style = below(10);
    for (int64_t& extent : extents_) {
      if (style < 4) extent = pick({16, 32, 64, 64, 64, 128});
      if (style >= 4) extent = 8 * (1 + below(17));
      if (style >= 5) extent = pick({16, 32, 48, 64, 80, 96, 128, 176, 192});
      if (style >= 7) extent = chance(60) ? 1 + below(70) : pick({1, 2, 4, 8, 16, 32, 64, 100, 229});
    }
    tidy_ = style < 7 && chance(70);
    operand_ = pick({Scalar::F16, Scalar::F16, Scalar::F16, Scalar::BF16, Scalar::BF16, Scalar::F32, Scalar::F64,
                     Scalar::I8, Scalar::I32});
    sum_ = is_float(operand_) ? std::max(operand_, Scalar::F32) : Scalar::I32;
    blocks_ = pick({1, 1, 2});
    threads_ = tidy_ ? pick({128, 128, 128, 256, 256, 384, 512, 64}) : pick({1, 8, 32, 48, 64, 96, 128, 128, 192, 256});
  }

  Call generate() {
    Kernel kernel{.name = "random", .grid = {blocks_, 1, 1}, .threads = threads_};
    kernel.cluster = chance(50) ? static_cast<int>(blocks_) : 1;
    steps(1 + below(5));
    kernel.body = b_.finish();
    call_.program.kernels.push_back(std::move(kernel));
    return std::move(call_);
  }

 private:
  // Arguments are evaluated in no fixed order, so no call draws in two of them.
  int64_t below(int64_t count) { return static_cast<int64_t>(random_() % count); }
  bool chance(int percent) { return below(100) < percent; }
  template <class Item>
  Item pick(const std::vector<Item>& items) {
    return items[below(std::ssize(items))];
  }
  template <class Item>
  Item pick(std::initializer_list<Item> items) {
    return pick(std::vector<Item>(items));
  }

  int64_t most_elements() const { return std::min(threads_ * 64, 128 * 96); }
  int64_t extent() { return extents_[below(3)]; }
  Scalar scalar() {
    return chance(90) ? pick({operand_, sum_}) : pick({Scalar::F32, Scalar::I32, Scalar::I16, Scalar::I64});
  }
  Scope scope() { return pick({Scope::Shared, Scope::Fragment}); }

  Shape shape() { return shape(pick({1, 2, 2, 2, 2, 2, 3})); }

  Shape shape(int rank) {
    Shape result(rank);
    for (int64_t& size : result) size = extent();
    if (result.size() == 3) result[below(3)] = 2 + below(2);
    while (element_count(result) > most_elements()) *std::ranges::max_element(result) /= 2;
    return result;
  }

  // The value, sometimes as an argument of which the compiler knows only bounds.
  Expr size(int64_t value, int percent_hidden) {
    if (!chance(percent_hidden)) return value;
    const int64_t multiple = chance(70) ? std::gcd(value, 16) : 1;
    const Bounds bounds = {std::min<int64_t>(value, below(4) == 0 ? 0 : 1), 1 << 20, multiple};
    call_.scalars.push_back(value);
    return call_.program.scalars.emplace_back(variable("n", chance(90) ? Scalar::I32 : Scalar::I64, bounds));
  }

  Buffer tensor(const char* name, Scalar element, const Shape& sizes) {
    std::vector<size_t> order(sizes.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (order.size() > 1 && chance(25)) std::swap(order[0], order[1]);
    Exprs shape;
    for (const int64_t each : sizes) shape.push_back(size(each, 25));
    Exprs strides(sizes.size());
    int64_t stride = !tidy_ && chance(10) ? 2 : 1;
    for (const size_t dim : order) {
      strides[dim] = size(stride, stride == 1 ? 0 : 25);
      stride = tidy_ || chance(50) ? round_up(stride * sizes[dim], 16) : stride * sizes[dim] + below(3);
    }
    const int64_t alignment = tidy_ || chance(60) ? 16 : std::max<int64_t>(byte_size(element), pick({1, 4, 8}));
    return call_.program.tensors.emplace_back(global_buffer(name, element, shape, strides, alignment));
  }

  // Part of a new tensor, which it may overhang. Blocks write to different parts.
  Region global_region(bool written, Scalar element, const Shape& extents) {
    Shape sizes;
    Exprs origin;
    if (written ? blocks_ > 1 : chance(30)) {
      sizes.push_back(blocks_);
      origin.push_back(block_index());
    }
    const size_t moving =
        counters_.empty() || chance(15) ? extents.size() : below(std::max<int64_t>(std::ssize(extents), 1));
    for (size_t dim = 0; dim < extents.size(); ++dim) {
      const int64_t unit = tidy_ ? 16 : 1;
      const int64_t offset = chance(60) ? 0 : unit * (below(5) - 1);
      const int64_t step = dim != moving ? 0 : pick({extents[dim], extents[dim], unit});
      const int64_t slack = chance(50) ? 0 : pick({unit, int64_t{1}}) * (below(7) - 3);
      sizes.push_back(std::max<int64_t>(offset + extents[dim] + step * (kMostIterations - 2) + slack, 1));
      origin.push_back(offset < 0 ? Expr(offset) : size(offset, 15));
      if (step != 0) origin.back() = origin.back() + pick(counters_) * step;
    }
    return {tensor(written ? "out" : "in", element, sizes), origin, extents};
  }

  // An index from 0 to `most`, the same in every thread.
  Expr uniform(int64_t most) {
    if (most == 0 || chance(50)) return below(most + 1);
    return (counters_.empty() || chance(30) ? block_index() + 1 : pick(counters_)) % (most + 1);
  }

  Region part_of(const Buffer& tile, const Shape& extents) {
    Region region(tile, Exprs(tile->rank()), extents);
    for (int dim = 0; dim < tile->rank(); ++dim) {
      const int64_t room = tile->constant_shape()[dim] - region.extents[dim];
      const int64_t unit = region.extents[dim] == 1 ? 1 : pick({int64_t{1}, int64_t{8}, region.extents[dim]});
      region.origin[dim] = uniform(room / unit) * unit;
    }
    return region;
  }

  static Buffer blank(Scope where, Scalar element, const Shape& extents) {
    return where == Scope::Shared ? shared_buffer("s", element, extents) : fragment_buffer("f", element, extents);
  }

  Buffer new_tile(Scope where, Scalar element, const Shape& extents) {
    const Buffer tile = blank(where, element, extents);
    overwrite(tile);
    return tiles_.emplace_back(tile);
  }

  Buffer known_tile(FunctionRef<bool(const Buffer&)> fits, int percent = 75) {
    std::vector<Buffer> fitting;
    std::ranges::copy_if(tiles_, std::back_inserter(fitting),
                         [&](const Buffer& tile) { return !std::ranges::contains(busy_, tile) && fits(tile); });
    return fitting.empty() || !chance(percent) ? nullptr : pick(fitting);
  }

  Buffer any_tile() {
    if (Buffer known = known_tile([](const Buffer&) { return true; }, 80)) return known;
    const Scope where = scope();
    const Scalar element = scalar();
    return new_tile(where, element, shape());
  }

  // Another tile that has room for `extents` in its last dimensions.
  Buffer tile_holding(const Shape& extents, const Buffer& other_than, int percent) {
    const auto holds = [&](const Buffer& tile) {
      const Shape has = tile->constant_shape();
      return tile != other_than && has.size() >= extents.size() &&
             std::equal(extents.rbegin(), extents.rend(), has.rbegin(), std::less_equal());
    };
    return known_tile(holds, percent);
  }

  void overwrite(const Region& region) {
    const Buffer source = tile_holding(region.extents, region.buffer, 50);
    if (chance(20)) {
      compute(region, false);
    } else if (source) {
      b_.copy(part_of(source, region.extents), region);
    } else {
      const Scalar element = chance(85) ? region.buffer->scalar : scalar();
      b_.copy(global_region(false, element, region.extents), region);
    }
  }

  // Some element of a tile for each point of a loop: mostly the matching one, be it transposed or broadcast.
  Expr element_of(const Buffer& tile, const Exprs& at, const Shape& extents) {
    Exprs indices;
    std::vector<bool> taken(at.size(), false);
    const bool backwards = chance(25);
    for (const int64_t size : tile->constant_shape()) {
      Expr index;
      for (size_t i = 0; i < at.size() && !index.defined(); ++i) {
        const size_t dim = backwards ? at.size() - 1 - i : i;
        if (taken[dim] || extents[dim] > size || (extents[dim] < size && chance(50))) continue;
        taken[dim] = true;
        index = chance(95) ? at[dim] + uniform(chance(50) ? 0 : size - extents[dim]) : size - 1 - at[dim];
      }
      if (!index.defined() && !at.empty() && chance(50)) {
        const Expr counter = pick(at);
        index = pick({counter % size, counter / 2 % size, counter * 3 % size, minimum(counter, size - 1)});
        if (chance(15)) index = cast(Scalar::I32, term(at, extents)) % size;
        if (chance(30)) index = b_.let("index", index);
      }
      indices.push_back(index.defined() ? index : uniform(size - 1));
    }
    return load(tile, indices);
  }

  Expr term(const Exprs& at, const Shape& extents) {
    const Buffer tile = known_tile([](const Buffer&) { return true; }, 80);
    if (tile) return cast(sum_, element_of(tile, at, extents));
    if (!at.empty() && chance(30)) return cast(sum_, pick(at) % 5);
    const Region input = global_region(false, scalar(), extents);
    Exprs indices = input.origin;
    for (size_t dim = 0; dim < at.size(); ++dim) {
      Expr& index = indices[indices.size() - at.size() + dim];
      index = index + at[dim];
    }
    if (!at.empty() && chance(10)) indices.back() = indices.back() + cast(Scalar::I32, load(input.buffer, indices));
    return cast(sum_, load(input.buffer, indices));
  }

  void compute(const Region& region, bool updates) {
    const Buffer& tile = region.buffer;
    Shape extents = region.spanned_extents();
    const bool transposed = chance(15);
    if (transposed) std::ranges::reverse(extents);
    busy_.push_back(tile);
    b_.parallel(extents, [&](const Exprs& at) {
      Exprs position = at;
      if (!at.empty() && chance(5)) position[0] = extents[0] - 1 - at[0];
      if (transposed) std::ranges::reverse(position);
      const Exprs indices = region.indices(position);
      Expr value = term(at, extents);
      if (chance(50)) value = b_.let("value", value);
      if (chance(50)) {
        const Op op = pick({Op::Add, Op::Sub, Op::Mul, Op::Max});
        value = apply(op, {value, term(at, extents)});
      }
      if (chance(10)) {
        const Buffer total = local_buffer("total", sum_);
        b_.store(total, {0}, value);
        b_.loop(0, 3, 1, [&](const Expr& i) {
          counters_.push_back(i);
          if (chance(30)) jump_if(term(at, extents) < 0);
          b_.store(total, {0}, load(total, {0}) + term(at, extents));
          counters_.pop_back();
        });
        value = load(total, {0});
      }
      if (updates && chance(70)) value = value + cast(sum_, load(tile, indices));
      if (chance(30)) value = cast(Scalar::I32, value) % 7 - 3;
      Expr condition = true;
      if (updates && chance(30)) condition = at.empty() || chance(50) ? term(at, extents) < 1 : at[0] <= at.back() + 2;
      if (updates && chance(5)) b_.when(term(at, extents) < 0, [&] { b_.continue_loop(); });
      const bool is_atomic = updates && tile->scope == Scope::Shared && chance(20);
      b_.when(condition, [&] {
        is_atomic ? b_.atomic(pick({Op::Add, Op::Max}), tile, indices, value) : b_.store(tile, indices, value);
      });
      if (chance(10)) {
        const Region output = global_region(true, sum_, extents);
        chance(50) ? b_.atomic(Op::Add, output.buffer, output.indices(at), value)
                   : b_.store(output.buffer, output.indices(at), value);
      }
    });
    busy_.pop_back();
  }

  Region some_of(const Buffer& tile, int percent_whole) {
    Shape extents = tile->constant_shape();
    if (chance(percent_whole)) return tile;
    for (int64_t& size : extents) size = pick({size, size, ceil_div(size, 2), 1 + below(size), int64_t{1}});
    return part_of(tile, extents);
  }

  Region operand(const Shape& extents, int percent_fragment, const Buffer& result) {
    const Scope where = chance(percent_fragment) ? Scope::Fragment : Scope::Shared;
    const auto fits = [&](const Buffer& tile) {
      return tile != result && tile->scope == where && tile->scalar == operand_ && tile->constant_shape() == extents;
    };
    if (const Buffer known = known_tile(fits, 50)) {
      if (where == Scope::Shared && chance(50)) b_.copy(global_region(false, operand_, extents), known);
      return known;
    }
    if (where == Scope::Fragment || chance(80)) return new_tile(where, operand_, extents);
    Shape larger = extents;
    if (chance(50)) {
      larger.insert(larger.begin(), 2);
    } else {
      larger[below(2)] *= 2;
    }
    return part_of(new_tile(where, operand_, larger), extents);
  }

  void multiply() {
    Buffer c = known_tile([&](const Buffer& tile) {
      return tile->scope == Scope::Fragment && tile->scalar == sum_ && tile->rank() == 2;
    });
    const Shape shape = c ? c->constant_shape() : this->shape(2);
    int64_t depth = extent();
    while (depth > 1 && depth * std::ranges::max(shape) > most_elements()) depth /= 2;
    GemmOptions options{.transpose_a = chance(30), .transpose_b = chance(50), .accumulate = false, .async = chance(25)};
    const Region a = operand(options.transpose_a ? Shape{depth, shape[0]} : Shape{shape[0], depth}, 30, c);
    const Region b = operand(options.transpose_b ? Shape{shape[1], depth} : Shape{depth, shape[1]}, 8, c);
    if (c) options.accumulate = chance(70) ? Expr(true) : uniform(2) > 0;
    if (!c) c = tiles_.emplace_back(blank(Scope::Fragment, sum_, shape));
    b_.gemm(a, b, c, options);
    if (!options.async) return;
    busy_.insert(busy_.end(), {a.buffer, b.buffer, c});
    awaited_ = false;
    if (chance(70)) chance(50) ? multiply() : step();
    busy_.resize(busy_.size() - 3);
    // A wait covers older products too.
    if (!awaited_ || chance(50)) b_.await_gemm(c);
    awaited_ = true;
  }

  void reduce() {
    Buffer source = known_tile([](const Buffer& tile) { return tile->scope == Scope::Fragment && tile->rank() > 0; });
    if (!source) source = new_tile(Scope::Fragment, sum_, shape());
    const int dim = static_cast<int>(below(source->rank()));
    Shape kept = source->constant_shape();
    kept.erase(kept.begin() + dim);
    if (kept.empty() && chance(50)) kept = {1};
    Buffer result = known_tile([&](const Buffer& tile) {
      return tile != source && tile->scope == Scope::Fragment && tile->scalar == source->scalar &&
             tile->constant_shape() == kept;
    });
    if (!result && chance(30)) result = new_tile(Scope::Fragment, source->scalar, kept);
    const bool accumulate = result && chance(80);
    if (!result) result = tiles_.emplace_back(blank(Scope::Fragment, source->scalar, kept));
    const Op bitwise = is_float(source->scalar) ? Op::Add : pick({Op::And, Op::Or, Op::Xor});
    b_.reduce(pick({Op::Add, Op::Max, Op::Min, bitwise}), source, dim, result, accumulate);
  }

  void output(const Buffer& tile) {
    const Region source = some_of(tile, 85);
    const Region to = global_region(true, chance(80) ? tile->scalar : sum_, source.extents);
    if (chance(85)) {
      b_.copy(source, to);
    } else if (chance(50)) {
      atomic_copy(b_, pick({Op::Add, Op::Add, Op::Min}), source, to);
    } else {
      b_.parallel(source.spanned_extents(), [&](const Exprs& at) {
        const Expr old = cast(sum_, load(to.buffer, to.indices(at)));
        b_.store(to.buffer, to.indices(at), old + cast(sum_, load(tile, source.indices(at))));
      });
    }
    if (!chance(10)) return;
    const Buffer again = blank(scope(), to.buffer->scalar, source.extents);
    b_.copy(to, again);
    b_.copy(again, global_region(true, again->scalar, source.extents));
  }

  // A value that every thread agrees on: from the launch, from a tensor or from a tile.
  Expr uniform_data(int64_t most) {
    const Buffer tile = known_tile([](const Buffer&) { return true; }, 25);
    if (!tile && chance(70)) return size(below(most + 1), 50);
    const Region input = tile ? part_of(tile, {}) : global_region(false, Scalar::I32, {1});
    const Expr value = cast(Scalar::I32, load(input.buffer, input.origin)) % (most + 1);
    if (chance(70)) return chance(50) ? b_.let("loaded", value) : value;
    const Buffer kept = local_buffer("kept", Scalar::I32);
    b_.store(kept, {0}, value);
    return load(kept, {0});
  }

  // Each product runs on into the next iteration, which awaits it.
  void trailing_products(const Expr& begin, const Expr& end) {
    const Shape size = shape(2);
    const int64_t depth = pick({16, 32, 64});
    const Buffer c = new_tile(Scope::Fragment, sum_, size);
    const Buffer a = shared_buffer("a", operand_, {size[0], depth});
    const Buffer b = shared_buffer("b", operand_, {size[1], depth});
    b_.pipelined(begin, end, static_cast<int>(1 + below(3)), [&](const Expr& counter) {
      counters_.push_back(counter);
      busy_.push_back(c);
      steps(below(2));
      busy_.pop_back();
      b_.await_gemm(c);
      for (const Buffer& tile : {a, b}) b_.copy(global_region(false, operand_, tile->constant_shape()), tile);
      b_.gemm(a, b, c, {.transpose_b = true, .async = true});
      counters_.pop_back();
    });
    busy_.push_back(c);
    steps(below(2));
    busy_.pop_back();
    b_.await_gemm(c);
  }

  // Every thread stores the same value.
  void poke() {
    const Buffer tile = known_tile([](const Buffer& each) { return each->scope == Scope::Shared; }, 100);
    if (tile) b_.store(tile, part_of(tile, {}).origin, 2);
  }

  void update_fragment() {
    const Buffer tile = known_tile([](const Buffer& each) { return each->scope == Scope::Fragment; }, 100);
    if (!tile) return;
    const Exprs indices = part_of(tile, {}).origin;
    b_.store(tile, indices, load(tile, chance(50) ? indices : part_of(tile, {}).origin) + 1);
  }

  // From here on a tile goes by the name of a view, so that no statement uses two.
  void reshape() {
    const Buffer tile = known_tile([](const Buffer&) { return true; }, 100);
    if (!tile) return;
    const int64_t count = element_count(tile->constant_shape());
    const int64_t last = std::gcd(count, extent());
    Exprs shape = chance(25) ? Exprs{count} : Exprs{count / last, last};
    if (tile->rank() > 0 && tile->rank() < 3 && chance(60)) {
      const int64_t dim = below(tile->rank());
      const int64_t run = std::gcd(tile->constant_shape()[dim], pick({2, 6, 8, 16, 32}));
      shape = tile->shape;
      shape[dim] = shape[dim] / run;
      shape.insert(shape.begin() + dim + 1, run);
    }
    *std::ranges::find(tiles_, tile) = view_of(tile, "v", tile->scalar, shape);
  }

  void jump_if(const Expr& condition) {
    b_.when(condition, [&] { chance(50) ? b_.break_loop() : b_.continue_loop(); });
  }

  void loop() {
    if (chance(70)) {
      b_.fill(tiles_.emplace_back(blank(Scope::Fragment, sum_, shape(2))), 0);
    }
    const Expr begin = chance(85) ? pick({0, 0, 1}) : uniform_data(1);
    const Expr end = uniform_data(kMostIterations - 1);
    const auto body = [&](const Expr& counter) {
      counters_.push_back(counter);
      if (chance(40)) {
        const size_t outer = tiles_.size();
        for (int64_t left = 1 + below(3); left > 0; --left) multiply();
        forget_from(outer);
      } else {
        steps(1 + below(2));
      }
      counters_.pop_back();
    };
    if (chance(10)) return trailing_products(begin, end);
    if (chance(75)) {
      b_.pipelined(begin, end, static_cast<int>(1 + below(4)), body);
    } else {
      b_.loop(begin, end, 1 + below(2), body);
    }
  }

  void step() {
    if (chance(5)) update_fragment();
    if (chance(5)) reshape();
    if (!counters_.empty() && busy_.empty() && chance(15)) jump_if(chance(50) ? uniform(2) > 1 : uniform_data(2) > 1);
    const int64_t kind = below(depth_ < 3 ? 20 : 15);
    if (kind < 5) return multiply();
    if (kind < 8) return reduce();
    if (kind < 11) return compute(some_of(any_tile(), 75), true);
    if (kind < 14) return overwrite(some_of(any_tile(), 60));
    if (kind < 15) return chance(60) ? output(any_tile()) : poke();
    if (kind < 19) return loop();
    const Expr condition = chance(50) ? uniform(1) > 0 : uniform_data(1) > 0;
    b_.when(condition, [&] { steps(1 + below(2)); }, [&] { steps(below(2)); });
  }

  // The tiles made on the way end here. Those that are not written out die early, and free their memory.
  void steps(int64_t count) {
    const size_t outer = tiles_.size();
    ++depth_;
    for (int64_t i = 0; i < count; ++i) step();
    --depth_;
    for (size_t i = outer; i < tiles_.size(); ++i) {
      const bool is_result = tiles_[i]->scope == Scope::Fragment || i + 1 == tiles_.size();
      if (chance(is_result ? 85 : 25)) output(Buffer(tiles_[i]));
    }
    forget_from(outer);
  }

  void forget_from(size_t first_tile) {
    tiles_.resize(first_tile);
    awaited_ = false;
  }

  std::mt19937 random_;
  std::array<int64_t, 3> extents_;
  bool tidy_;  // aligned so that the fast instructions apply
  Scalar operand_;
  Scalar sum_;
  int64_t blocks_;
  int threads_;

  Call call_;
  Builder b_;
  std::vector<Buffer> tiles_;  // whose every element is defined
  std::vector<Buffer> busy_;   // in the hands of an asynchronous product, or being written
  Exprs counters_;
  int depth_ = 0;
  bool awaited_ = false;  // whether a wait has surely been passed since the last asynchronous product
};

}  // namespace

Call random_call(uint32_t seed) { return Generator(seed).generate(); }

}  // namespace tile::testing
