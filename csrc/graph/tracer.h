// Runs formulas at one symbolic point, and collects what they do as the terms of a nest.
#pragma once

#include <map>
#include <set>

#include "graph/definition.h"

namespace tile::graph {

// Where a kernel's tensor starts.
struct Address {
  ValueId storage;
  Size offset;

  bool operator==(const Address&) const = default;
};

// A nest, and where a call finds its arguments.
struct TracedNest {
  Nest nest;
  std::vector<Address> addresses;    // by tensor
  std::vector<Argument> parameters;  // sizes, and numbers that come from the host
  std::string signature;             // equal for nests that differ only in their addresses and numbers
};

// The extent and stride of each axis along an access, with neighbours merged where they can be.
using Pattern = std::vector<std::pair<Size, Size>>;

Pattern merged(const Pattern& pattern);

class Tracer {
 public:
  // For a value that is not a view: the storage to load it from, or nothing to compute it on the spot.
  using Locate = std::function<std::optional<ValueId>(ValueId)>;

  Tracer(const Lowered& lowered, const Spans& spans, Locate locate);

  // For formulas.

  const Graph& graph() const { return lowered_.graph; }
  const Strided& layout(ValueId id) const { return lowered_.layout(id); }
  // The indices must be in range wherever the present mask holds. Surplus leading ones, and those of dimensions of size
  // 1, are ignored, as in broadcasting.
  Expr read(ValueId id, const Indices& at);
  // A constant, a size, a number or a tensor that stays on the host, as a bool, i64 or f64.
  Expr number(const Argument& argument);
  Expr size(const Size& size);
  // An i64, and back.
  Expr value(const Index& index);
  Index index(const Expr& value, const Size& extent) { return atoms_.add_value(let(value), extent); }
  // The same for a value from a tensor: one out of range fails the call with "index 7 is out of bounds `context`".
  // With `wraps`, negative ones count from the end.
  Index checked_index(const Expr& value, const Size& extent, bool wraps, const std::string& context);
  // The indices of the element at a row-major offset.
  Indices unravel(Index offset, const Sizes& sizes);
  // `body` touches no memory and fails no check unless the condition holds.
  Expr masked(const Expr& condition, FunctionRef<Expr()> body);
  void check(const Expr& fails, std::vector<std::string> text, Exprs values = {});
  // Names a value, so that it is computed once.
  Expr let(const Expr& value);

  // For fusion.

  // The row-major count of points, along all spans or only the kept ones.
  const Index& all_points() const { return all_points_; }
  const Index& kept_points() const { return kept_points_; }
  // Evaluates a definition whose points, in the order of its memory, are counted by `points`.
  Expr compute(ValueId id, const Index& points);
  void store(ValueId storage, const Index& offset, const Expr& value, const Expr& mask = true,
             std::optional<Op> combine = std::nullopt);
  // The hosting kernel has the element of `storage` at `own`, and perhaps those near it. Givens are numbered from 0.
  void give(ValueId storage, const Index& own, bool has_neighbours);
  // The shortest aligned run, of a power of two, that holds each point's own given elements and the others it reads.
  std::optional<int> reach();
  // Hands a value to the hosting kernel.
  void result(const Expr& value) { add({.kind = Nest::Kind::Result, .value = value}, {}); }
  // Makes the updates of a scatter or an overwrite.
  void update(ValueId id, ValueId storage);

  struct Read {
    ValueId storage;
    std::optional<Pattern> pattern;  // absent unless it is linear and starts at the first element
    bool is_linear = false;
    bool needs_memory = true;  // the reader cannot compute the value on the spot
  };

  // These leave out what no result depends on.
  std::vector<Read> reads(const Exprs& results) const;
  int cost(const Exprs& results) const;
  bool has_checks() const;
  // The parts of the spans that a value varies along.
  std::set<int> parts_used(const Expr& value) const;
  // The same value without the names that `let` gave.
  Expr spelled_out(const Expr& value) const;

  struct Walk {
    Address start;
    std::map<int, Pattern> parts;
  };

  // Where a value comes from, if it is a plain load.
  std::optional<Walk> as_walk(const Expr& value) const;
  const ValueIds& numbers() const { return numbers_; }
  const std::set<int>& nodes() const { return nodes_; }
  TracedNest finish() const;

 private:
  struct Term {
    Nest::Term term;
    ValueId storage;
    std::optional<Index> index;  // the offset of an access, or the value of a Compute without one
  };

  struct Known {
    Index offset;
    Expr mask;
    Expr value;
  };

  struct Given {
    ValueId storage;
    Index own;
    bool has_neighbours = false;
  };

  // Absent unless the hosting kernel has it.
  Expr given(ValueId id, const Index& offset);
  Expr element(ValueId id, const Index& offset, const Indices* at);
  Expr evaluate(ValueId id, const Index& offset, const Indices* at);
  Expr reduce(ValueId id);
  Expr add(Nest::Term term, const Expr& like, ValueId storage = {}, std::optional<Index> index = std::nullopt);
  Expr parameter(const Argument& source, bool is_data);
  std::vector<bool> live_terms(const Exprs& results) const;
  int term_of(const Expr& variable) const;

  friend class NestWriter;

  const Lowered& lowered_;
  Locate locate_;
  Atoms atoms_;
  Index all_points_;
  Index kept_points_;
  Expr mask_ = true;
  std::vector<Given> givens_;
  std::vector<Term> terms_;
  std::map<const ExprNode*, int> term_by_variable_;
  std::map<int, std::vector<Known>> known_;  // by value
  std::vector<std::pair<Argument, Expr>> parameters_;
  ValueIds numbers_;
  std::set<int> nodes_;
};

// The same value in a form that the simplifier takes to wrap, as tensors' integers do.
Expr as_data(const Expr& value);

}  // namespace tile::graph
