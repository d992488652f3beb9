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

class Routine {
 public:
  virtual ~Routine() = default;
  // Compiles if need be. May be called from several threads at once.
  std::shared_ptr<const BoundRoutine> bind(const Graph& graph, const Situation& situation) const;

 private:
  virtual BoundRoutine bind_afresh(const Graph& graph, const Situation& situation) const = 0;

  mutable std::mutex mutex_;
  mutable Situation last_situation_;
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
};

KernelCall nest_call(const std::string& name, TracedNest traced);
// The epilogue's axes have the parts 0, 1 and 2 for the product's batch, rows and columns.
KernelCall product_call(const std::string& name, const Lowered& lowered, ValueId product, TracedNest epilogue);
KernelCall attention_call(const Lowered& lowered, const Attention& attention);

}  // namespace tile::graph
