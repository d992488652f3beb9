// What one call of a graph runs, step by step.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "graph/graph.h"
#include "kernels/gemm.h"

namespace tile::graph {

// A node that is run as it stands, by ATen or by its callback.
struct Fallback {
  std::string reason;
};

// activation(a @ b + bias), broadcasting as torch.matmul does.
struct Product {
  ValueId a;
  ValueId b;
  std::optional<ValueId> bias;
  Activation activation = Activation::None;
};

// Pointwise nodes with results of one shape, as one kernel.
struct Chain {
  ValueIds tensors;                    // what it loads
  std::vector<Argument> host_numbers;  // what it gets by value
};

struct Step {
  std::variant<Fallback, Product, Chain> work;
  std::vector<Node> nodes;  // those that it stands for
  ValueIds results;
  ValueIds last_uses;  // values that nothing needs after this step

  template <class Work>
  const Work* as() const {
    return std::get_if<Work>(&work);
  }
  // The node of a fallback that no pass has given a reason yet, and otherwise null.
  const Node* undecided() const;
  ValueIds operands() const;
  // "gemm_gelu", "add_mul_tanh". Steps that do the same have the same name.
  std::string kernel_name() const;
};

struct Plan {
  Graph graph;  // its nodes have moved into the steps
  ValueIds unused_inputs;
  std::vector<Step> steps;
};

Plan make_plan(Graph graph);

// For each value, how often steps and outputs mention it.
std::vector<int> count_uses(const Plan& plan);

}  // namespace tile::graph
