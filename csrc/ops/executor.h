// Runs a graph in one call: our kernels, and ATen between them.
#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <memory>
#include <vector>

#include "graph/plan.h"

namespace tile {

using Stack = std::vector<c10::IValue>;

// Replaces a node's arguments with its results.
using Callback = std::function<void(Stack&)>;

class Executor {
 public:
  // `callbacks` is indexed by Node::callback. Kernels are compiled when a call first needs them.
  Executor(graph::Graph graph, std::vector<Callback> callbacks);
  ~Executor();

  const graph::Plan& plan() const { return plan_; }
  // Lets go of each input after its last use. May be called from several threads at once.
  Stack run(Stack inputs) const;

  struct Frame;
  class Runner;

 private:
  graph::Plan plan_;
  std::vector<std::unique_ptr<Runner>> runners_;  // one for each step
};

// The state of one call.
struct Executor::Frame {
  const graph::Graph& graph;
  Stack values;
  std::vector<int64_t> symbols;
  Stack stack;  // scratch, kept for its capacity

  c10::IValue& operator[](graph::ValueId id) { return values[static_cast<size_t>(id.index)]; }
  int64_t evaluate(const Expr& size) const { return graph.evaluate(size, symbols); }
  // Also gives the symbols that it shows their values.
  void define(graph::ValueId id, c10::IValue value);
  // Anything but a list.
  c10::IValue read(const graph::Argument& argument);
};

// Runs one step.
class Executor::Runner {
 public:
  virtual ~Runner() = default;
  virtual void run(Frame& frame) const = 0;
};

// For a product or a chain.
std::unique_ptr<Executor::Runner> make_kernel_runner(const graph::Graph& graph, const graph::Step& step);

}  // namespace tile
