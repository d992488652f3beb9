// What each value of a graph is, once its operator has been lowered. A few primitives stand for all operators, and none
// says where its value is computed or whether it is ever stored: fusion decides that.
#pragma once

#include <deque>
#include <functional>

#include "graph/graph.h"
#include "graph/index.h"
#include "kernels/activation.h"
#include "kernels/attention.h"
#include "kernels/nest.h"

namespace tile::graph {

class Tracer;
struct TracedNest;

// A tensor as kernels see it. Every view operator comes down to other sizes, strides and offset in the same storage.
struct Strided {
  Scalar scalar = Scalar::F32;
  std::string device;
  Sizes sizes;
  Sizes strides;
  ValueId storage;  // itself, unless it is a view
  Size offset;      // from that value's first element

  int rank() const { return static_cast<int>(sizes.size()); }
  Size count() const { return product_of(sizes); }
  // The dimensions from the outermost in memory to the innermost, without those of size 1. Nothing unless it is dense.
  std::optional<std::vector<int>> dense_order() const;
  // Whether both put each element in the same place of their storage.
  bool lies_like(const Strided& other) const;
};

// In its storage. Surplus leading indices are ignored.
Index offset_of(const Strided& layout, const Indices& at);

// Dense strides, with the dimensions in `order` from the outermost on. The others must have size 1.
Sizes strides_in_order(const Sizes& sizes, const std::vector<int>& order);

// One element, from its indices. It runs after lowering has ended, so it captures by value.
using Formula = std::function<Expr(Tracer&, const Indices&)>;

// What one point of a scatter writes.
struct Update {
  Indices where;
  Expr value;
  Expr mask = true;
  std::optional<Index> offset;  // in place of `where`
};

using UpdateFormula = std::function<Update(Tracer&, const Indices&)>;

// activation(a @ b + bias). Each is a batch of matrices, broadcast to the product's batch.
struct Product {
  ValueId a;
  ValueId b;
  std::optional<ValueId> bias;
  Activation activation = Activation::None;
  std::optional<ValueId> picks;  // dense i32, one for each batch: which matrix of b it takes. b then has any number
};

// Either pass.
struct Attention {
  std::vector<std::pair<AttentionProblem::Role, ValueId>> operands;  // the results among them
  ValueIds results;
  AttentionOptions options;

  // Optional nests over [batch, head, query, key], which the kernel evaluates for each score. The last varies only
  // with the batch.
  enum Hook : uint8_t { kMaskMod, kScoreMod, kScoreSlope, kKeyCount, kHooks };
  std::array<std::shared_ptr<const TracedNest>, kHooks> hooks;
};

struct Definition {
  enum class Kind : uint8_t {
    Given,      // an input, or a result of a fallback
    View,       // of layout->storage
    Map,        // formula
    Reduce,     // `combine` over `dims` of source, a Map. They stay, with size 1
    Scan,       // the same up to each element
    Scatter,    // source, a Map that nothing else reads, after an update from each of `points`
    Overwrite,  // no value: copies source into target, which is given
    Product,
    Attention,  // the first of its results
    Sibling,    // another result of source
  };

  Kind kind = Kind::Given;
  std::optional<Strided> layout;  // absent for what kernels cannot touch
  int node = -1;                  // the one that it was lowered from

  Formula formula;
  std::optional<ValueId> copy_of;  // of a Map that only repeats a value, in the same layout
  bool is_undefined = false;       // of a Map whose elements may be anything
  ValueId source;
  std::vector<int> dims;
  std::optional<Op> combine;
  Nest::Pairing pairing = Nest::Pairing::None;
  ValueId partner;
  Sizes points;
  UpdateFormula update;
  ValueId target;
  Product product;
  Attention attention;
};

// A definition that computes something, or else a node that is run as it stands, by ATen or by its callback.
struct Event {
  std::optional<ValueId> value;
  int node = -1;
  std::string reason;
};

struct Lowered {
  Graph graph;
  std::deque<Definition> definitions;  // by value
  std::vector<Event> events;           // in an order that can run

  const Definition& operator[](ValueId id) const { return definitions[static_cast<size_t>(id.index)]; }
  const Strided& layout(ValueId id) const;
  ValueId storage(ValueId id) const { return (*this)[id].layout ? layout(id).storage : id; }
  // With the sizes that the graph was traced at.
  int64_t estimate(const Size& size) const { return graph.evaluate(size.expr(), graph.hints); }
};

Lowered lower_graph(Graph graph);

}  // namespace tile::graph
