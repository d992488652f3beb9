// What the rule for an operator works with: the node's arguments, and the primitives to define its results by.
#pragma once

#include <span>
#include <string_view>

#include "graph/element.h"
#include "graph/tracer.h"

namespace tile::graph {

using Dims = std::vector<int>;

// A tensor that is `base` with `part` in place of `region`, a view of the same storage.
struct Insertion {
  Strided base;
  Strided region;
  ValueId part;
};

class Lowering {
 public:
  explicit Lowering(Graph graph);
  Lowered run();

  const Lowered& lowered() const { return lowered_; }
  const Graph& graph() const { return lowered_.graph; }
  const Node& node() const { return lowered_.graph.nodes[static_cast<size_t>(node_)]; }
  int node_index() const { return node_; }
  const Definition& definition(ValueId id) const { return lowered_[id]; }
  const Strided& operator[](ValueId id) const { return lowered_.layout(id); }
  // Whether it is a Map whose operands are still as they were when it was defined.
  bool can_look_through(ValueId id) const;
  // As tracing predicts it.
  const Strided& result(int index = 0) const;
  bool has_result(int index) const;
  bool on_cpu() const { return device_ == "cpu"; }

  // Arguments, by their positions in the schema. These decline what they cannot give.

  const Argument& argument(int position) const { return node().arguments.at(static_cast<size_t>(position)); }
  bool has(int position) const { return position < std::ssize(node().arguments) && !argument(position).is_none(); }
  ValueId tensor(const Argument& argument) const;
  ValueId tensor(int position) const { return tensor(argument(position)); }
  std::optional<ValueId> optional_tensor(int position) const;
  ValueIds tensors(int position) const;
  int64_t integer(int position) const;
  double real(int position) const;
  bool flag(int position) const { return has(position) && integer(position) != 0; }
  Size size(int position) const;
  Sizes sizes(int position) const;
  // A single one stands for `count` of them.
  Shape integers(int position, size_t count = 1) const;
  int dim(int position, int rank) const;
  // All of them, if none is given.
  Dims dims(int position, int rank) const;

  // New values.

  // Laid out in the order of `like`'s memory, or else row-major.
  ValueId map(Scalar scalar, Sizes sizes, Formula formula, std::optional<ValueId> like = std::nullopt);
  // From one element of each operand, converted to `math`. They broadcast to the first, whose layout the result has.
  using Elementwise = std::function<Expr(Tracer&, const Exprs&)>;
  ValueId zip(Scalar math, const ValueIds& operands, Elementwise body, std::optional<Scalar> scalar = std::nullopt);
  // What a scatter can start from if it is to write every element.
  ValueId undefined(Scalar scalar, Sizes sizes, std::optional<ValueId> like = std::nullopt);
  ValueId converted(Scalar scalar, ValueId id);
  // Over dimensions that stay, with size 1. Bool and narrow types must be converted first.
  ValueId reduce(Op combine, ValueId source, const Dims& dims, Nest::Pairing pairing = {}, ValueId partner = {});
  ValueId scan(Op combine, ValueId source, int dim);
  ValueId scatter(ValueId initial, Sizes points, std::optional<Op> combine, UpdateFormula update);
  ValueId product(Scalar scalar, Sizes sizes, const Product& product);
  ValueId view(ValueId id, Sizes sizes, Sizes strides, const Size& offset = 0);
  ValueId reshape(ValueId id, const Sizes& sizes);
  ValueId expand(ValueId id, const Sizes& sizes);
  // What `derive` makes of a view. All nodes that ask for it with the same `purpose` get one value.
  ValueId shared(const std::string& purpose, ValueId id, FunctionRef<ValueId()> derive);
  // In row-major order.
  ValueId contiguous(ValueId id);
  // An i64 without dimensions, new for each call.
  ValueId seed();

  // Results.

  void define(int index, Formula formula);
  void define_undefined(int index);
  // Converted, and reshaped if it has other sizes.
  void define(int index, ValueId value);
  // The result is `self` after a scatter. Sums of narrow floats are taken in f32.
  void define_scatter(ValueId self, Sizes points, std::optional<Op> combine, UpdateFormula update);
  void define_attention(const Attention& attention);
  // For a result without elements, beside a first one that has some.
  void define_empty(int index);
  void define_view(int index, ValueId base, const Size& offset);
  // Copies `source` into `target`, which is what the result then names.
  void overwrite(ValueId target, ValueId source);
  // Defines the result as a scatter if that can be done in place, and says so.
  bool define_insertion(ValueId base, Insertion insertion);

 private:
  struct Shared {
    std::string purpose;
    Strided origin;
    ValueId value;
  };

  void lower_node();
  void describe(ValueId id);
  // Whether a later node overwrites its storage.
  bool is_overwritten(ValueId id) const;
  bool is_only_inserted(ValueId id) const;
  ValueId add(Definition definition, std::optional<ValueId> id = std::nullopt);
  Strided dense(Scalar scalar, Sizes sizes, std::optional<ValueId> like) const;
  ValueId copy(ValueId source, Strided layout);
  void draw_seeds();

  Lowered lowered_;
  ValueIds returned_;
  int node_ = 0;
  int last_mutation_ = -1;               // a node
  std::map<int, Insertion> insertions_;  // by value
  std::vector<Shared> shared_;
  std::string device_;
  std::map<std::string, std::pair<ValueId, int64_t>> seeds_;  // for each device, the tensor and how many it holds
};

// The type that arithmetic on `scalar` is done in.
constexpr Scalar math_type(Scalar scalar) { return is_narrow_float(scalar) ? Scalar::F32 : scalar; }

// Whether "aten.add.Tensor" is `op`, "aten.add", with one of the overloads, which are separated by spaces.
bool is_overload(std::string_view name, std::string_view op, std::string_view overloads);

struct Rule {
  std::string_view op;
  std::string_view overloads;
  void (*lower)(Lowering&);
};

// A file for each.
std::span<const Rule> view_rules();
std::span<const Rule> creation_rules();
std::span<const Rule> product_rules();
std::span<const Rule> attention_rules();
std::span<const Rule> reduction_rules();
std::span<const Rule> norm_rules();
std::span<const Rule> cross_entropy_rules();
std::span<const Rule> indexing_rules();
std::span<const Rule> window_rules();
std::span<const Rule> convolution_rules();
std::span<const Rule> special_rules();

// Shared by rules.
ValueId sum_of(Lowering& l, ValueId x, const Dims& dims);
ValueId mean_of(Lowering& l, ValueId x, const Dims& dims);
// The element of `part` if it starts at `starts` and has this point of `whole`, and otherwise `outside`.
Expr read_placed(Tracer& t, ValueId part, const Indices& at, const Sizes& starts, const Sizes& whole,
                 const Expr& outside);
Size count_of(const Strided& tensor, const Dims& dims);
// Whether that can be proved of an integer tensor while compiling.
bool is_all_zeros(const Lowering& l, ValueId id);

ValueId exponentials(Lowering& l, ValueId x, bool is_summed = false);

struct SoftmaxParts {
  ValueId peak;
  ValueId shifted;  // x - peak
  ValueId terms;    // its exponentials
  ValueId total;
};

SoftmaxParts softmax_parts(Lowering& l, ValueId x, const Dims& dims, bool wants_terms = true);

struct Moments {
  ValueId mean;
  ValueId centered;    // x - mean
  ValueId deviations;  // the sum of its squares
};

// `x` is f32 or f64.
Moments moments_of(Lowering& l, ValueId x, const Dims& dims);

}  // namespace tile::graph
