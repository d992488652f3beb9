// A nest: scalar terms, evaluated at every point of some axes. It is the one kernel behind pointwise chains, gathers,
// scatters, scans and reductions, and so behind norms and softmax. This is x - sum(x, dim=1):
//
//   axes   row: 512, column: 768 (reduced)
//   terms  a = load x    b = reduce add a    c = a - b    store out c
//
// A reduction's result is known at every point, so later terms may use it and be reduced in turn.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ir/builder.h"
#include "targets/target.h"

namespace tile {

// Extents and strides are i64 constants or parameters.
struct Nest {
  struct Axis {
    Expr index;  // an i64 variable
    Expr extent;
    bool reduced = false;
    int part = 0;  // in a nest that another kernel hosts, which of that kernel's dimensions it lies in
  };

  // A further dimension of a tensor, whose index the term computes. Nothing outside its extent is touched.
  struct Lookup {
    Expr extent;
    Expr stride;
  };

  struct Tensor {
    Scalar scalar = Scalar::F32;
    Exprs strides;  // along each axis
    std::vector<Lookup> lookups;
  };

  enum class Kind : uint8_t {
    Compute,  // variable = value
    Given,    // variable comes from the hosting kernel, which is told `given` and the indices
    Result,   // value goes to the hosting kernel
    Load,     // variable = tensor[indices], or zero unless mask
    Reduce,   // variable = combine(value) over the reduced axes
    Scan,     // the same, up to this point of the one reduced axis
    Store,    // tensor[indices] = value if mask; with `combine`, an update that other points may make too
    Check,    // fails the call if mask, with `indices` between the pieces of `text`
  };

  // How a sum follows from an earlier reduction of x, so that one pass over a long row can find both.
  enum class Pairing : uint8_t {
    None,
    Exponentials,  // of exp(x - max(x)): online softmax
    Deviations,    // of (x - mean(x))^2, given sum(x): Welford's method
  };

  struct Term {
    Kind kind = Kind::Compute;
    Expr variable;
    Expr value;
    Expr mask = true;
    int tensor = -1;
    Exprs indices;
    std::optional<Op> combine;
    Pairing pairing = Pairing::None;
    int partner = -1;  // the earlier reduction
    std::vector<std::string> text;
    int given = 0;
  };

  Exprs parameters;        // i64 variables: sizes, or as data variables any bits
  std::vector<Axis> axes;  // at least one, in the order of memory: the last should be contiguous
  std::vector<Tensor> tensors;
  std::vector<Term> terms;  // each uses only earlier ones
};

// One call.
struct NestProblem {
  Shape parameters;
  Shape alignments;  // of each tensor's address in bytes, at most 16

  int64_t value_of(const Nest& nest, const Expr& size) const;
};

// What code may assume of a call's values.
struct NestFacts {
  enum class Range : uint8_t { Any, Natural, Positive, WholeVectors };

  std::vector<Range> parameters;
  Shape alignments;
  bool wide_indices = false;

  bool operator==(const NestFacts&) const = default;
};

NestFacts find_facts(const Nest& nest, const NestProblem& problem, const Target& target);

// A tile's columns lie along the last axis. Its rows lie along all axes of the other kind, reduced or kept; where
// nothing is reduced, along all other axes.
struct NestTiling {
  int rows = 1;
  int columns = 1;
  int row_threads = 1;
  int column_threads = 1;  // in each block of the cluster
  int cluster = 1;
  int blocks_per_unit = 1;
  int neighbour = -1;     // an axis that some tensor is contiguous along, and that the rows follow first
  bool resident = false;  // one tile holds all that is reduced, so memory is read once
  bool split = false;     // several blocks share each reduction, and a kernel follows each pass

  bool operator==(const NestTiling&) const = default;
};

// All that the code depends on. Many problems share a variant.
struct NestVariant {
  NestFacts facts;
  NestTiling tiling;

  bool operator==(const NestVariant&) const = default;
};

struct NestChoice {
  NestVariant variant;
  std::vector<int64_t> scalars;  // this problem's values for the program's
};

// The cost model: a pure function. Nothing if the problem has no point to store.
std::optional<NestChoice> choose_nest(const Nest& nest, const NestProblem& problem, const Target& target);

// For a few rows that one block of another kernel reduces by itself.
NestVariant choose_nest_for_block(const Nest& nest, const NestProblem& problem, int threads, const Target& target);

// The program's tensors are the nest's.
Program build_nest(const std::string& name, const Nest& nest, const NestVariant& variant, const Target& target);

}  // namespace tile
