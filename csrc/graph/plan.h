// What one call of a graph runs, step by step.
#pragma once

#include <variant>

#include "graph/routine.h"

namespace tile::graph {

// A node that is run as it stands, by ATen or by its callback.
struct Fallback {
  Node node;
  std::string reason;
};

// Its values are storages and numbers, never views.
struct Step {
  std::variant<Fallback, KernelCall> work;
  std::vector<std::string> ops;  // those that it stands for
  ValueIds operands;
  ValueIds results;    // a kernel's are allocated before it runs
  ValueIds written;    // operands that a kernel changes
  ValueIds last_uses;  // values that nothing needs after this step

  template <class Work>
  const Work* as() const {
    return std::get_if<Work>(&work);
  }
};

struct Plan {
  Graph graph;
  std::vector<std::optional<Strided>> layouts;  // by value. One that lives in another's memory is a view of it
  std::vector<std::string> views;               // the operators that became layouts
  ValueIds unused_inputs;
  std::vector<Step> steps;

  const Strided& layout(ValueId id) const { return layouts[static_cast<size_t>(id.index)].value(); }
  ValueId storage(ValueId id) const { return layouts[static_cast<size_t>(id.index)] ? layout(id).storage : id; }
};

Plan make_plan(Graph graph);

}  // namespace tile::graph
