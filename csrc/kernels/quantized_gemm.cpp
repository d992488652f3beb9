#include "kernels/quantized_gemm.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

#include "ir/compose.h"
#include "kernels/gemm_operands.h"
#include "kernels/nest_hosting.h"

namespace tile {
namespace {

constexpr int64_t kCodesPerWord = 8;
constexpr int64_t kShuffledRun = 32;
constexpr int kFractionBits = 23;
constexpr int kExponentBias = 127;

// The levels of NormalFloat, from the QLoRA paper.
constexpr std::array kNormalLevels = {-1.0,
                                      -0.6961928009986877,
                                      -0.5250730514526367,
                                      -0.39491748809814453,
                                      -0.28444138169288635,
                                      -0.18477343022823334,
                                      -0.09105003625154495,
                                      0.0,
                                      0.07958029955625534,
                                      0.16093020141124725,
                                      0.24611230194568634,
                                      0.33791524171829224,
                                      0.44070982933044434,
                                      0.5626170039176941,
                                      0.7229568362236023,
                                      1.0};

// A thread holds eight of each 32 columns of a matrix instruction's operand, in pairs that are 8 apart. A sum does not
// mind its order, so both operands are taken in one that makes those the eight codes of one word.
struct Shuffled {
  Expr word;
  Expr code;

  explicit Shuffled(const Expr& column)
      : word(column / kShuffledRun * 4 + column % 8 / 2), code(column % kShuffledRun / 8 * 2 + column % 2) {}
};

class Weights {
 public:
  Weights(const QuantizedWeights& given, Program& program, Arguments& arguments, const Target& target)
      : given_(given), program_(program) {
    const int64_t per_word = is_packed() ? kCodesPerWord : 1;
    const int64_t unit = is_packed() ? 4 : 16;
    const Exprs sizes = {arguments.size("weight_rows", given.n),
                         arguments.size("weight_words", round_up(ceil_div(given.k, per_word), unit), unit, unit)};
    const Expr stride = arguments.stride("weight_stride", given.row_bytes * unit / 16, unit);
    codes = program.tensors.emplace_back(
        global_buffer("codes", is_packed() ? Scalar::U32 : Scalar::I8, sizes, {stride, constant(Scalar::I64, 1)}, 16));
    const Expr groups = arguments.size("weight_groups", given.group == 0 ? 1 : ceil_div(given.k, given.group));
    const auto by_group = [&](const std::string& name, const Matrices& matrices) {
      const Exprs strides = {arguments.stride(name + "_row_stride", matrices.row_stride),
                             arguments.stride(name + "_group_stride", matrices.column_stride)};
      return program.tensors.emplace_back(
          global_buffer(name, matrices.scalar, {sizes[0], groups}, strides, target.element_alignment(matrices.scalar)));
    };
    scales_ = by_group("scales", given.scales);
    if (given.zeros) zeros_ = by_group("zeros", *given.zeros);
    if (given.format == WeightFormat::Nf4) list_levels();
  }

  bool is_packed() const { return given_.format != WeightFormat::Int8; }

  // The weight of a row in the group that holds column `depth`, from code number `index` of a word.
  Expr value(const Expr& word, const Expr& index, const Expr& row, const Expr& depth) const {
    const Exprs group = {row, given_.group == 0 ? 0 : depth / given_.group};
    const Expr zero = zeros_ ? cast(Scalar::F32, load(zeros_, group))
                             : real_constant(Scalar::F32, given_.format == WeightFormat::Int4 ? 8 : 0);
    return level(word, index, zero) * scale(load(scales_, group));
  }

  Expr at(const Expr& row, const Expr& column) const {
    return value(load(codes, {row, is_packed() ? column / kCodesPerWord : column}), column % kCodesPerWord, row,
                 column);
  }

  Buffer codes;

 private:
  Expr level(const Expr& word, const Expr& index, const Expr& zero) const {
    if (!is_packed()) return cast(Scalar::F32, word) - zero;
    const auto bits = [](const Expr& x) { return cast(Scalar::U32, x); };
    if (given_.format == WeightFormat::Int4) {
      // Left where it is in its half of the word, a code is the fraction of a float whose last place is its own.
      const Expr place = bits(index % 4 * 4);
      const Expr half = apply(Op::ShiftRight, {word, bits(index / 4 * 16)});
      const Expr base = apply(Op::ShiftLeft, {kExponentBias + kFractionBits - place, kFractionBits});
      const Expr code = apply(Op::And, {half, apply(Op::ShiftLeft, {bits(15), place})});
      return bitcast(Scalar::F32, apply(Op::Or, {code, base})) - (bitcast(Scalar::F32, base) + zero);
    }
    const Expr code = apply(Op::And, {apply(Op::ShiftRight, {word, bits(index * 4)}), 15});
    return levels_ ? load(levels_, {cast(Scalar::I32, code)}) : decode_nibble(Nibble::E2M1, cast(Scalar::U8, code));
  }

  static Expr scale(const Expr& stored) {
    if (stored->type.scalar != Scalar::U8) return cast(Scalar::F32, stored);
    const Expr power = bitcast(Scalar::F32, apply(Op::ShiftLeft, {cast(Scalar::U32, stored), kFractionBits}));
    return select(equal(stored, 255), std::numeric_limits<double>::quiet_NaN(),
                  select(equal(stored, 0), 0x1p-127, power));
  }

  void list_levels() {
    levels_ = program_.workspaces.emplace_back(dense_global_buffer("levels", Scalar::F32, {std::ssize(kNormalLevels)}));
    Builder k;
    k.parallel({1}, [&](const Exprs&) {
      for (int code = 0; code < std::ssize(kNormalLevels); ++code) k.store(levels_, {code}, kNormalLevels[code]);
    });
    program_.kernels.push_back({.name = "quantized_list_levels", .threads = 64, .body = k.finish()});
  }

  const QuantizedWeights& given_;
  Program& program_;
  Buffer scales_;
  Buffer zeros_;
  Buffer levels_;
};

// Calls `body` with each row and column of a matrix, and with some that overhang it.
Kernel over_matrix(std::string name, const Exprs& sizes, FunctionRef<void(Builder&, const Expr&, const Expr&)> body) {
  constexpr int64_t kRows = 4;
  constexpr int64_t kColumns = 512;
  const Expr across = ceil_div(sizes[1], kColumns);
  Builder k;
  const Expr row = k.let("row", block_index() / across * kRows);
  const Expr column = k.let("column", block_index() % across * kColumns);
  k.parallel({kRows, kColumns}, [&](const Exprs& at) { body(k, row + at[0], column + at[1]); });
  return {
      .name = std::move(name), .grid = {ceil_div(sizes[0], kRows) * across, 1, 1}, .threads = 256, .body = k.finish()};
}

bool expands_in_registers(const QuantizedGemmProblem& problem, const Target& target) {
  return !target.is_sequential() && byte_size(problem.x.scalar) == 2;
}

GemmProblem plain_problem(const QuantizedGemmProblem& p) {
  const Matrices weights = {p.x.scalar, 0, 1, std::max<int64_t>(p.weights.k, 2)};
  return {.m = p.m, .n = p.weights.n, .k = p.weights.k, .a = p.x, .b = weights, .c = p.out, .may_split = false};
}

}  // namespace

// Expanding a tile and multiplying it take turns, so several groups of waves share each unit.
GemmConfig choose_quantized_config(const QuantizedGemmProblem& problem, const Target& target) {
  if (!expands_in_registers(problem, target)) return choose_gemm_config(plain_problem(problem), target);
  constexpr int kRows = 128;
  constexpr int kMostStages = 8;
  constexpr int64_t kFewestSharedSteps = 4;
  const int64_t most_tokens = target.bulk_copy ? 256 : 64;
  const auto tokens = static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(problem.m, 16, most_tokens)));
  GemmConfig config = {.tile_m = kRows,
                       .tile_n = tokens,
                       .tile_k = tokens <= 32 ? 128 : 64,
                       .threads = kRows / 16 * target.wave_size,
                       .blocks_per_unit = tokens <= 32 && target.async_copy ? 2 : 1,
                       .swapped = true};
  const int weight_bits = problem.weights.format == WeightFormat::Int8 ? 8 : 4;
  const int64_t stage_bytes = int64_t{config.tile_k} * (kRows * weight_bits / 8 + tokens * 2);
  const int64_t strip_bytes = int64_t{kRows} * std::min(tokens, 128) * 2;
  const int64_t fitting = (target.shared_budget(config.blocks_per_unit) - strip_bytes - 1024) / stage_bytes;
  config.stages = static_cast<int>(std::min<int64_t>(fitting, target.bulk_copy ? kMostStages : 3));
  if (tokens > 128) return config;
  const int64_t tiles = ceil_div(problem.weights.n, kRows) * ceil_div(problem.m, tokens);
  const int64_t parts =
      std::min(target.units * config.blocks_per_unit / tiles, problem.weights.k / config.tile_k / kFewestSharedSteps);
  config.sharers = static_cast<int>(parts > 1 ? parts * tiles : 1);
  return config;
}

GemmProgram build_quantized_gemm(const QuantizedGemmProblem& p, const GemmConfig& config, const Target& target) {
  const bool in_registers = expands_in_registers(p, target);
  if (in_registers && (!config.swapped || config.tile_k % kShuffledRun != 0)) {
    fail("16-bit products with quantised weights are swapped, with a tile_k that is a multiple of {}", kShuffledRun);
  }
  Program added;
  Shape values;
  Arguments arguments(added, values);
  const Weights weights(p.weights, added, arguments, target);
  const Sides sides{config.swapped};
  const GemmProblem product = plain_problem(p);
  const GemmProblem oriented = config.swapped ? transposed(product) : product;
  const auto place = [&](const Expr& row, const Expr& column) {
    const Exprs both = sides(row, column);
    return Exprs{0, both[0], both[1]};
  };

  OperandBuilder operands(added, arguments, 1, target);
  const Shape x_sizes = sides(product.m, product.k);
  Buffer x = added.tensors.emplace_back(
      operands.tensor("x", config.swapped ? oriented.b : oriented.a, x_sizes[0], x_sizes[1]));
  const Buffer out = added.tensors.emplace_back(operands.tensor("out", oriented.c, oriented.m, oriented.n, true));
  const Buffer bias = p.bias ? added.tensors.emplace_back(operands.bias(*p.bias, 1, product.n)) : nullptr;
  const Buffer factor = p.has_factor ? added.tensors.emplace_back(global_buffer("factor", Scalar::F32, {1}, {1},
                                                                                target.element_alignment(Scalar::F32)))
                                     : nullptr;
  if (in_registers && weights.is_packed()) {
    const Exprs sizes = {arguments.size("tokens", p.m),
                         arguments.size("depth", round_up(product.k, kShuffledRun), kShuffledRun, kShuffledRun)};
    BufferNode copy = *dense_global_buffer("x_shuffled", p.x.scalar, {1, sizes[0], sizes[1]});
    std::swap(copy.shape[1], copy.shape[2]);
    std::swap(copy.strides[1], copy.strides[2]);
    const Buffer given = std::exchange(x, added.workspaces.emplace_back(make_buffer(std::move(copy))));
    added.kernels.push_back(
        over_matrix("quantized_shuffle", sizes, [&](Builder& k, const Expr& row, const Expr& column) {
          const Shuffled from(column);
          k.store(x, place(row, column), load(given, place(row, from.word * kCodesPerWord + from.code)));
        }));
  }

  const int64_t per_word = weights.is_packed() ? kCodesPerWord : 1;
  const Buffer words =
      in_registers ? shared_buffer("words", weights.codes->scalar, {config.tile_m, config.tile_k / per_word}) : nullptr;
  GemmFusion fusion = {.parts = {{.products = {product}}}};
  fusion.loads = [&](Builder&, const Exprs& origin) {
    const auto load_x = [&, row = origin[1]](Builder& k, const Expr& depth, const Buffer& tile) {
      k.copy({x, place(row, depth), tile->constant_shape()}, tile);
    };
    const auto load_weights = [&, row = origin[2]](Builder& k, const Expr& depth, const Buffer& tile) {
      if (in_registers) return k.copy({weights.codes, {row, depth / per_word}, words->constant_shape()}, words);
      k.parallel(tile->constant_shape(), [&](const Exprs& at) {
        const Exprs own = sides(at[0], at[1]);
        k.store(tile, at, weights.at(row + own[1], depth + own[0]));
      });
    };
    return GemmLoads{load_x, load_weights};
  };
  const auto expand_and_multiply = [&](Builder& k, const GemmStep& step) {
    // Said so that a thread sees how few scales it needs.
    const int64_t run = std::gcd(p.weights.group, config.tile_k);
    const Buffer expanded = fragment_buffer("weights", p.x.scalar, {config.tile_m, config.tile_k});
    k.parallel(expanded->constant_shape(), [&](const Exprs& at) {
      const Shuffled own(at[1]);
      const Expr word = weights.is_packed() ? own.word : at[1];
      const Expr depth = step.depth + (run % kShuffledRun == 0 ? at[1] : word * per_word) / run * run;
      k.store(expanded, at, weights.value(load(words, {at[0], word}), own.code, step.origin[2] + at[0], depth));
    });
    k.gemm(expanded, step.right, step.sums, {.accumulate = step.continues});
  };
  if (in_registers) fusion.multiply = expand_and_multiply;
  fusion.parts[0].epilogue = [&](Builder& k, const Exprs& at, GemmResults results) {
    const Expr sum = factor ? results(0, 0) * load(factor, {0}) : results(0, 0);
    k.store(out, place(at[1], at[2]), bias ? sum + cast(Scalar::F32, load(bias, {0, 0, at[2]})) : sum);
  };

  GemmProgram gemm = build_gemm(fusion, config, target);
  append_arguments(gemm.program, added);
  gemm.scalars.append_range(values);
  gemm.program.kernels.back().name.insert(0, "quantized_");
  gemm.program.kernels.insert_range(gemm.program.kernels.begin(), std::move(added.kernels));
  return gemm;
}

GemmProgram build_dequantize(const QuantizedWeights& given, const Matrices& result, const Target& target) {
  GemmProgram built;
  Program& program = built.program;
  Arguments arguments(program, built.scalars);
  const Weights weights(given, program, arguments, target);
  const Buffer out = program.tensors.emplace_back(
      OperandBuilder(program, arguments, 1, target).tensor("out", result, given.n, given.k, true));
  program.kernels.push_back(
      over_matrix("dequantize", {out->shape[1], out->shape[2]}, [&](Builder& k, const Expr& row, const Expr& column) {
        k.store(out, {0, row, column}, weights.at(row, column));
      }));
  return built;
}

}  // namespace tile
