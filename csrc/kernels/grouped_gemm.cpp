#include "kernels/grouped_gemm.h"

#include "kernels/gemm_operands.h"
#include "kernels/nest_hosting.h"

namespace tile {
namespace {

constexpr Bounds kNatural = {0, Arguments::kLargestSize};

// What both products declare. Whatever the offsets say, groups lie within the rows.
class Groups {
 public:
  Groups(const GroupedGemmProblem& problem, const GemmConfig& chosen, const Target& target)
      : config(chosen), sides{config.swapped}, target_(target) {
    config.sharers = 0;
    count = arguments.size("groups", problem.groups);
    rows = arguments.size("rows", problem.rows);
  }

  Buffer matrices(const char* name, Matrices given, int64_t batch, int64_t height, int64_t width, bool in_vectors) {
    if (config.swapped) std::swap(given.row_stride, given.column_stride);
    const Shape sizes = sides(height, width);
    OperandBuilder operands(added, arguments, batch, target_);
    return added.tensors.emplace_back(operands.tensor(name, given, sizes[0], sizes[1], in_vectors));
  }

  Buffer indices(const char* name, Scalar scalar, const Expr& size) {
    return added.tensors.emplace_back(
        global_buffer(name, scalar, {size}, {constant(Scalar::I64, 1)}, target_.element_alignment(scalar)));
  }

  Exprs at(const Buffer& buffer, const Expr& batch, const Expr& row, const Expr& column) const {
    const Exprs both = sides(row, column);
    return {batch_in(buffer, batch), both[0], both[1]};
  }

  Expr end_of(Builder& k, const Buffer& offsets, const Expr& group, const Expr& start) const {
    return k.let("end", select(group < count, minimum(maximum(load(offsets, {group}), start), rows), rows), kNatural);
  }

  GemmProgram build(const GemmFusion& fusion) const {
    GemmProgram gemm = build_gemm(fusion, config, target_);
    append_arguments(gemm.program, added);
    gemm.scalars.append_range(values);
    gemm.program.kernels.back().name.insert(0, "grouped_");
    return gemm;
  }

  GemmConfig config;
  Sides sides;
  Program added;
  Shape values;
  Arguments arguments{added, values};
  Expr count;
  Expr rows;

 private:
  const Target& target_;
};

// Which row of a tensor each row of the groups is.
struct RowMap {
  Buffer indices;  // optional
  Expr limit;

  // An index out of range becomes a row outside the tensor.
  Expr operator()(const Expr& row) const {
    if (!indices) return row;
    const Expr index = load(indices, {row});
    return select(is_valid(index), cast(Scalar::I32, index), limit);
  }

  Expr is_valid(const Expr& index) const { return index >= 0 && index < cast(Scalar::I64, limit); }

  void check(Builder& k, const Expr& row) const {
    if (!indices) return;
    const Expr index = k.let("index", load(indices, {row}));
    k.when(!is_valid(index), [&] {
      k.message(Opcode::Abort, {"tile::grouped_gemm: " + indices->name + "[", "] is ", ", but there are ", " rows"},
                {row, index, limit});
    });
  }
};

// Cuts each group into bands of `height` rows, and lists the group, the first row and the group's end of each.
Kernel list_bands(const Groups& groups, const Buffer& offsets, const Buffer& bands, int64_t height,
                  const std::array<RowMap, 2>& maps) {
  constexpr int kThreads = 256;
  const Buffer state = local_buffer("state", Scalar::I32, {2});  // the rows and the bands of earlier groups
  Builder k;
  k.parallel({kThreads}, [&](const Exprs& at) {
    const Expr own = k.let("own", block_index() * kThreads + at[0]);
    k.when(own < groups.rows, [&] {
      for (const RowMap& map : maps) map.check(k, own);
    });
    k.when(own < groups.count, [&] {
      const Expr given = k.let("given", load(offsets, {own}));
      const Expr earlier = k.let("earlier", load(offsets, {own - 1}));
      k.when(given < earlier || given > groups.rows, [&] {
        k.message(Opcode::Abort, {"tile::grouped_gemm: offsets[", "] is ", ", but must be from ", " to ", ""},
                  {own, given, earlier, groups.rows});
      });
    });
    k.when(own < bands->shape[0], [&] {
      const auto list = [&](const Exprs& entry) {
        for (int i = 0; i < std::ssize(entry); ++i) k.store(bands, {own, i}, entry[i]);
      };
      list({0, 0, 0});
      for (const int i : {0, 1}) k.store(state, {i}, 0);
      k.loop(0, groups.count + 1, 1, [&](const Expr& group) {
        const Expr start = k.let("start", load(state, {0}), kNatural);
        const Expr end = groups.end_of(k, offsets, group, start);
        const Expr place = k.let("place", own - load(state, {1}));
        const Expr count = k.let("count", ceil_div(maximum(end - start, 0), height));
        k.when(place >= 0 && place < count, [&] { list({group, start + place * height, end}); });
        k.store(state, {0}, end);
        k.store(state, {1}, load(state, {1}) + count);
      });
    });
  });
  const Expr checked = maps[0].indices || maps[1].indices ? groups.rows : Expr(0);
  return {.name = "grouped_gemm_list_bands",
          .grid = {ceil_div(maximum(bands->shape[0], checked), kThreads), 1, 1},
          .threads = kThreads,
          .body = k.finish()};
}

}  // namespace

// Each band is one of a batch of products.
GemmProgram build_grouped_gemm(const GroupedGemmProblem& p, ChooseGemmConfig choose, const Target& target) {
  // Groups are uneven, so they fill tiles of the mean's height no better than taller ones.
  GemmProblem product = {p.groups, ceil_div(3 * p.rows, 2 * p.groups), p.n, p.k, p.inputs, p.weights, p.outputs};
  product.may_split = false;
  Groups groups(p, choose(product, target), target);
  const GemmConfig& config = groups.config;
  product.m = groups.sides(config.tile_m * config.cluster_m, config.tile_n * config.cluster_n)[0];
  product.batch = ceil_div(p.rows, product.m) + p.groups;

  const bool gathers = p.gathered_rows != 0;
  const bool scatters = p.scattered_rows != 0;
  const Buffer inputs = groups.matrices("inputs", p.inputs, 1, gathers ? p.gathered_rows : p.rows, p.k, gathers);
  const Buffer weights = groups.matrices("weights", p.weights, p.groups, p.k, p.n, false);
  const Buffer outputs = groups.matrices("outputs", p.outputs, 1, scatters ? p.scattered_rows : p.rows, p.n, true);
  const Buffer offsets = groups.indices("offsets", Scalar::I32, groups.count);
  const auto row_map = [&](const char* name, bool is_given, const Buffer& tensor) {
    return RowMap{is_given ? groups.indices(name, Scalar::I64, groups.rows) : nullptr,
                  tensor->shape[config.swapped ? 2 : 1]};
  };
  const RowMap input_row = row_map("gather", gathers, inputs);
  const RowMap output_row = row_map("scatter", scatters, outputs);
  const Buffer bands = groups.added.workspaces.emplace_back(
      dense_global_buffer("bands", Scalar::I32, {groups.arguments.size("all_bands", product.batch), 3}));
  const Expr steps = groups.arguments.size("all_steps", ceil_div(p.k, config.tile_k));

  Expr group;
  Expr first;
  Expr end;
  GemmFusion fusion = {.parts = {{.products = {product}}}};
  fusion.loads = [&](Builder& k, const Exprs& origin) {
    group = k.let("group", load(bands, {origin[0], 0}), kNatural);
    first = k.let("first", load(bands, {origin[0], 1}), kNatural);
    end = k.let("end", load(bands, {origin[0], 2}), kNatural);
    const auto load_inputs = [&, row = first + origin[1]](Builder& b, const Expr& depth, const Buffer& tile) {
      if (!gathers) return b.copy({inputs, groups.at(inputs, 0, row, depth), tile->constant_shape()}, tile);
      b.parallel(tile->constant_shape(), [&](const Exprs& at) {
        const Exprs own = groups.sides(at[0], at[1]);
        b.store(tile, at, load(inputs, groups.at(inputs, 0, input_row(row + own[0]), depth + own[1])));
      });
    };
    const auto load_weights = [&, column = origin[2]](Builder& b, const Expr& depth, const Buffer& tile) {
      b.copy({weights, groups.at(weights, group, depth, column), tile->constant_shape()}, tile);
    };
    return GemmLoads{load_inputs, load_weights, k.let("steps", select(first < end, steps, 0), kNatural)};
  };
  fusion.parts[0].epilogue = [&](Builder& k, const Exprs& at, GemmResults results) {
    const Expr row = first + at[1];
    const Expr value = cast(outputs->scalar, select(group < groups.count, results(0, 0), 0));
    k.append({Store{outputs, groups.at(outputs, 0, output_row(row), at[2]), value, row < end}, Location::current()});
  };
  GemmProgram gemm = groups.build(fusion);
  std::vector<Kernel>& kernels = gemm.program.kernels;
  kernels.insert(kernels.begin(), list_bands(groups, offsets, bands, product.m, {input_row, output_row}));
  return gemm;
}

// The rows are seen from a group's start, and its steps end where it does. What the first step has of other groups
// then lies before the tensor, and reads as zeros.
GemmProgram build_grouped_weight_gradient(const GroupedGemmProblem& p, ChooseGemmConfig choose, const Target& target) {
  const Matrices inputs_from_any_row = {p.inputs.scalar, p.inputs.row_stride, 1, p.inputs.row_stride};
  const Matrices outputs_from_any_row = {p.outputs.scalar, p.outputs.row_stride, p.outputs.row_stride, 1};
  GemmProblem product = {p.groups, p.k, p.n, ceil_div(p.rows, p.groups), inputs_from_any_row, outputs_from_any_row,
                         p.weights};
  product.may_split = false;
  Groups groups(p, choose(product, target), target);
  const Buffer inputs = groups.matrices("inputs", inputs_from_any_row, p.rows + 1, p.k, p.rows, false);
  const Buffer weights = groups.matrices("weights", p.weights, p.groups, p.k, p.n, true);
  const Buffer outputs = groups.matrices("outputs", outputs_from_any_row, p.rows + 1, p.rows, p.n, false);
  const Buffer offsets = groups.indices("offsets", Scalar::I32, groups.count);

  GemmFusion fusion = {.parts = {{.products = {product}}}};
  fusion.loads = [&](Builder& k, const Exprs& origin) {
    const Expr start = groups.end_of(k, offsets, origin[0] - 1, 0);
    const Expr length = k.let("length", groups.end_of(k, offsets, origin[0], start) - start, kNatural);
    const Expr steps = k.let("steps", maximum(ceil_div(length, groups.config.tile_k), 1));
    const Expr first = k.let("first", length - steps * groups.config.tile_k);
    const auto load_inputs = [=, &groups](Builder& b, const Expr& depth, const Buffer& tile) {
      b.copy({inputs, groups.at(inputs, start, origin[1], first + depth), tile->constant_shape()}, tile);
    };
    const auto load_outputs = [=, &groups](Builder& b, const Expr& depth, const Buffer& tile) {
      b.copy({outputs, groups.at(outputs, start, first + depth, origin[2]), tile->constant_shape()}, tile);
    };
    return GemmLoads{load_inputs, load_outputs, steps};
  };
  fusion.parts[0].epilogue = [&](Builder& k, const Exprs& at, GemmResults results) {
    k.store(weights, groups.at(weights, at[0], at[1], at[2]), results(0, 0));
  };
  return groups.build(fusion);
}

}  // namespace tile
