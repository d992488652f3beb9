// What a step of a plan launches. Identical layers share one routine, and so compile and bind it once.
#pragma once

#include <memory>
#include <mutex>

#include "graph/tracer.h"
#include "kernels/attention.h"
#include "kernels/gemm.h"
#include "runtime/device.h"

namespace tile::graph {

using GemmChooser = GemmConfig (*)(const GemmProblem&, const Target&);

// All that a launch depends on, other than where its tensors are.
struct Situation {
  Device* device = nullptr;
  GemmChooser choose_gemm = choose_gemm_config;
  Shape symbols;
  Shape numbers;     // from the host: an integer as it is, a real as the bits of a double
  Shape alignments;  // of the step's addresses in bytes, at most 16

  bool operator==(const Situation&) const = default;
};

struct BoundRoutine {
  struct Tensor {
    size_t address = 0;  // among the step's
    int64_t bytes = 0;   // to add to it
  };

  std::unique_ptr<Launch> launch;  // null if there is nothing to do
  std::vector<Tensor> tensors;     // follows Program::tensors
};

class SituationReader;

class Routine {
 public:
  virtual ~Routine() = default;
  // Compiles if need be. May be called from several threads at once.
  std::shared_ptr<const BoundRoutine> bind(const Graph& graph, const Situation& situation) const;
  // What it would ask Situation::choose_gemm about.
  virtual std::optional<GemmProblem> product(const Graph& /*graph*/, const Situation& /*situation*/) const {
    return {};
  }

 private:
  // Learns sizes only from the reader.
  virtual BoundRoutine bind_afresh(const Situation& situation, SituationReader& reader) const = 0;

  mutable std::mutex mutex_;
  mutable Situation last_situation_;  // without its symbols, of which a routine depends on few
  mutable std::vector<std::pair<Expr, int64_t>> last_sizes_;
  mutable std::shared_ptr<const BoundRoutine> last_bound_;
};

// A routine, and where one step finds its arguments.
struct KernelCall {
  std::string name;
  std::string device;
  std::string signature;  // equal where the routines are
  std::shared_ptr<const Routine> routine;
  std::vector<Address> addresses;
  ValueIds numbers;
  bool needs_alignment = false;  // of every storage, to 16 bytes

  // These append to the addresses, numbers and signature.
  void add(const Strided& tensor);
  void add(const TracedNest& traced);
};

// Goes through a situation in the order in which things were added to the call.
class SituationReader {
 public:
  SituationReader(const Graph& graph, const Situation& situation) : graph_(graph), situation_(situation) {}

  const Graph& graph() const { return graph_; }
  // Those that it was asked for and that can change, with their values.
  const std::vector<std::pair<Expr, int64_t>>& sizes_read() const { return sizes_read_; }

  int64_t value(const Size& size) { return evaluate(size.expr()); }
  // Zero along a dimension of size 1.
  Shape strides(const Strided& tensor);
  int64_t next_alignment() { return situation_.alignments[addresses_++]; }
  // Also appends the values of its parameters to `scalars`.
  NestProblem next_nest(const TracedNest& traced, Shape& scalars);

 private:
  int64_t evaluate(const Expr& size);

  const Graph& graph_;
  const Situation& situation_;
  std::vector<std::pair<Expr, int64_t>> sizes_read_;
  size_t addresses_ = 0;
  size_t numbers_ = 0;
};

BoundRoutine with_tensors_in_order(std::unique_ptr<Launch> launch, size_t count);

// Several must all be pointwise, and run side by side.
KernelCall nest_call(const std::string& name, std::vector<TracedNest> nests);

// One part of a GemmFusion.
struct TracedProducts {
  ValueIds products;
  // Its axes have the parts 0, 1 and 2 for the batch, rows and columns. Without it, the product is stored as it is.
  std::optional<TracedNest> epilogue;
  int reach = 1;
};

// The prologue stores the first operand.
KernelCall product_call(const std::string& name, const Lowered& lowered, std::vector<TracedProducts> parts,
                        std::optional<TracedNest> prologue);
KernelCall attention_call(const Lowered& lowered, const Attention& attention);

}  // namespace tile::graph
