// Runs a graph in one call: segments of our kernels, and ATen between them.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "graph/graph.h"

namespace tile {

namespace graph {
struct Plan;
struct Step;
}  // namespace graph

using Stack = std::vector<c10::IValue>;

// Replaces a node's arguments with its results.
using Callback = std::function<void(Stack&)>;

struct ExecutorOptions {
  bool replays = true;    // whether segments of short kernels become device graphs
  bool is_tuned = false;  // whether products take the configurations that measurements have found
};

c10::ScalarType dtype_for(Scalar scalar);

struct StepSummary {
  std::optional<std::string> kernel;
  std::vector<std::string> ops;
  std::string reason;  // for a fallback
  bool is_view = false;
};

class Executor {
 public:
  // `callbacks` is indexed by Node::callback. Kernels are compiled when a call first needs them.
  Executor(graph::Graph graph, std::vector<Callback> callbacks, const ExecutorOptions& options = {});
  ~Executor();

  // Lets go of each input after its last use. May be called from several threads at once.
  Stack run(Stack inputs) const;
  // Compiles every kernel for the sizes that the graph was traced with, and runs none.
  void compile() const;
  // One for each of its products that has no winner yet, at those sizes. None may run during a capture.
  std::vector<std::function<void()>> measurements() const;
  std::vector<StepSummary> summary() const;
  // How many segments of its calls were replayed.
  int64_t replays() const { return replays_; }

  struct Layout;
  struct Frame;
  class Runner;
  class Segment;

 private:
  void compile_ahead(const Frame& frame) const;
  // The inputs that kernels only read, and whose memory lies among that of one that they write.
  graph::ValueIds overlapped_inputs(Frame& frame) const;

  std::unique_ptr<const graph::Plan> plan_;
  ExecutorOptions options_;
  std::vector<std::optional<Layout>> layouts_;  // by value
  std::vector<std::unique_ptr<Runner>> runners_;
  graph::ValueIds written_inputs_;
  mutable std::atomic<bool> has_run_ = false;
  mutable std::atomic<bool> was_traced_with_overlap_ = false;
  mutable std::atomic<int64_t> replays_ = 0;
};

// A tensor as the plan has it.
struct Executor::Layout {
  c10::ScalarType dtype;
  c10::Device place;
  Exprs sizes;
  Exprs strides;
  graph::ValueId storage;
  Expr offset;
};

using Extents = c10::SmallVector<int64_t, 5>;

// The state of one call.
struct Executor::Frame {
  const Executor& executor;
  const graph::Graph& graph;
  Stack values;  // of storages and numbers
  Shape symbols;
  Stack stack;  // scratch, kept for its capacity

  c10::IValue& operator[](graph::ValueId id) { return values[static_cast<size_t>(id.index)]; }
  int64_t evaluate(const Expr& size) const { return graph.evaluate(size, symbols); }
  Extents evaluate(const Exprs& sizes) const;
  const Layout& layout(graph::ValueId id) const { return executor.layouts_[static_cast<size_t>(id.index)].value(); }
  // Also gives the symbols that it shows their values.
  void define(graph::ValueId id, c10::IValue value);
  // Anything but a list. A view is only made here, for ATen or the caller.
  c10::IValue read(const graph::Argument& argument);
  // Whether a storage's values are plainly in memory, and where the plan has them. Throws if it is another tensor.
  bool is_as_planned(graph::ValueId id, c10::IntArrayRef sizes, c10::IntArrayRef strides);
  // Replaces it with a copy for which that holds.
  void conform(graph::ValueId id);
};

class Executor::Runner {
 public:
  virtual ~Runner() = default;
  virtual void run(Frame& frame) const = 0;
};

}  // namespace tile
