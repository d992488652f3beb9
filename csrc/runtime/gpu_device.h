// A GPU's device, executables, launches and replays, for either vendor. `Api` has what differs:
//   Context, ContextScope   names a GPU; makes it this thread's for a while
//   KernelLaunch            one kernel with all but its addresses: run, add_to a graph, update a node
//   modules(), graphs()     the entry points
//   has_graphs(), prepare(kernel, function), kUpdatesPerGraph
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "codegen/codegen.h"
#include "runtime/binding.h"
#include "runtime/compile.h"
#include "runtime/gpu_driver.h"
#include "runtime/replay.h"

namespace tile::gpu {

// Throws an Error if it has more than `most_along_x` blocks along x, or too many along y or z.
std::array<uint32_t, 3> checked_grid(const Kernel& kernel, const BoundKernel& bound, int64_t most_along_x);

// Lets this thread load code, or make and free graphs, without invalidating one that is being captured.
class RelaxedCaptureScope {
 public:
  explicit RelaxedCaptureScope(const ModuleCalls& calls) : calls_(calls) { exchange(); }
  ~RelaxedCaptureScope() { exchange(); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;

 private:
  void exchange() { calls_.exchange_capture_mode.function(&mode_); }

  const ModuleCalls& calls_;
  CaptureMode mode_ = CaptureMode::Relaxed;
};

class ReplayableLaunch : public Launch {
 public:
  // As tile::make_replay, for launches of this one's device.
  virtual std::unique_ptr<Replay> make_replay(std::span<const Launch* const> launches) const = 0;
};

template <class Api>
class GraphReplay;

template <class Api>
class StreamLaunch final : public ReplayableLaunch {
 public:
  StreamLaunch(const Program& program, Api::Context context, const std::vector<Function>& functions,
               const std::vector<int64_t>& scalars)
      : context_(context), binding_(program, scalars) {
    for (const BoundKernel& bound : binding_.kernels()) {
      kernels_.emplace_back(program.kernels[bound.index], functions[bound.index], bound, binding_);
    }
  }

  void run(std::span<void* const> tensors, Caller& caller) const override {
    Frame frame = binding_.begin_call(tensors, caller);
    void* stream = caller.stream();
    const typename Api::ContextScope scope(context_);
    for (const auto& kernel : kernels_) kernel.run(frame, stream);
  }

  std::unique_ptr<Replay> make_replay(std::span<const Launch* const> launches) const override {
    return Api::has_graphs() ? std::make_unique<GraphReplay<Api>>(launches) : nullptr;
  }

 private:
  friend class GraphReplay<Api>;

  Api::Context context_;
  Binding binding_;
  std::vector<typename Api::KernelLaunch> kernels_;
};

// The graph is built node by node. Capturing a stream would fail, and break their call, if other threads synchronised.
template <class Api>
class GraphReplay final : public Replay, private Caller {
 public:
  explicit GraphReplay(std::span<const Launch* const> launches) {
    for (const Launch* launch : launches) {
      const auto& own = dynamic_cast<const StreamLaunch<Api>&>(*launch);
      entries_.push_back({&own});
      context_ = own.context_;
      workspace_bytes_ = std::max(workspace_bytes_, own.binding_.workspace_bytes());
    }
  }

  ~GraphReplay() override {
    const RelaxedCaptureScope relaxed(Api::modules());
    discard();
  }
  GraphReplay(const GraphReplay&) = delete;
  GraphReplay& operator=(const GraphReplay&) = delete;

  int64_t workspace_bytes() const override { return workspace_bytes_; }

  bool run(std::span<void* const> tensors, void* workspace, void* stream) override {
    const typename Api::ContextScope scope(context_);
    CaptureStatus status = CaptureStatus::None;
    Api::graphs().is_capturing(stream, &status);
    if (status != CaptureStatus::None) return false;
    workspace_ = workspace;
    if (runnable_ == nullptr || updates_ >= Api::kUpdatesPerGraph) {
      build(tensors);
    } else {
      for_each_change(tensors, [&](const Entry& entry, Frame& frame) {
        for (size_t i = 0; i < entry.nodes.size(); ++i, ++updates_)
          entry.launch->kernels_[i].update(runnable_, entry.nodes[i], frame);
      });
    }
    Api::graphs().launch(runnable_, stream);
    return true;
  }

 private:
  struct Entry {
    const StreamLaunch<Api>* launch = nullptr;
    std::vector<GraphNode> nodes;
    std::vector<void*> addresses;  // that the nodes have: the tensors', then the workspace's
  };

  // A graph that is running is only freed once it has ended.
  void discard() {
    if (runnable_ != nullptr) Api::graphs().destroy_runnable.function(std::exchange(runnable_, nullptr));
    if (graph_ != nullptr) Api::graphs().destroy.function(std::exchange(graph_, nullptr));
  }

  void build(std::span<void* const> tensors) {
    const RelaxedCaptureScope relaxed(Api::modules());
    discard();
    updates_ = 0;
    Api::graphs().create(&graph_, 0);
    for (Entry& entry : entries_) entry = {entry.launch};
    GraphNode last = nullptr;
    for_each_change(tensors, [&](Entry& entry, Frame& frame) {
      for (const auto& kernel : entry.launch->kernels_)
        last = entry.nodes.emplace_back(kernel.add_to(graph_, last, frame));
    });
    Api::graphs().instantiate(&runnable_, graph_, 0);
  }

  void for_each_change(std::span<void* const> tensors, FunctionRef<void(Entry&, Frame&)> point_nodes) {
    for (Entry& entry : entries_) {
      const Binding& binding = entry.launch->binding_;
      const std::span<void* const> own = tensors.first(binding.tensor_count());
      tensors = tensors.subspan(own.size());
      void* workspace = binding.workspace_bytes() > 0 ? workspace_ : nullptr;
      if (!entry.addresses.empty() && entry.addresses.back() == workspace &&
          std::equal(own.begin(), own.end(), entry.addresses.begin()))
        continue;
      Frame frame = binding.begin_call(own, *this);
      entry.addresses.clear();
      point_nodes(entry, frame);
      entry.addresses.assign(own.begin(), own.end());
      entry.addresses.push_back(workspace);
    }
  }

  void* allocate(int64_t /*bytes*/) override { return workspace_; }
  void* stream() override { internal_error("a graph's nodes have no stream"); }
  void parallel_for(int64_t /*count*/, FunctionRef<void(int64_t, int64_t)> /*body*/) override {
    internal_error("a graph runs nothing on the host");
  }

  Api::Context context_ = {};
  std::vector<Entry> entries_;
  int64_t workspace_bytes_ = 0;
  void* workspace_ = nullptr;
  Graph graph_ = nullptr;
  RunnableGraph runnable_ = nullptr;
  int64_t updates_ = 0;  // of nodes, since the graph was built
};

// It keeps the images, which HIP goes on reading.
template <class Api>
class LoadedProgram final : public Executable {
 public:
  LoadedProgram(CompiledProgram compiled, Api::Context context) : compiled_(std::move(compiled)), context_(context) {
    const RelaxedCaptureScope relaxed(Api::modules());
    const typename Api::ContextScope scope(context);
    for (size_t i = 0; i < compiled_.images.size(); ++i) {
      const Kernel& kernel = compiled_.signature.kernels[i];
      Module module = nullptr;
      Api::modules().load(&module, compiled_.images[i].data());
      Api::modules().get_function(&functions_.emplace_back(), module, symbol_name(kernel).c_str());
      Api::prepare(kernel, functions_.back());
    }
  }

  std::unique_ptr<Launch> bind(const std::vector<int64_t>& scalars) const override {
    return std::make_unique<StreamLaunch<Api>>(compiled_.signature, context_, functions_, scalars);
  }

 private:
  CompiledProgram compiled_;
  Api::Context context_;
  std::vector<Function> functions_;
};

template <class Api>
class GpuDevice final : public Device {
 public:
  GpuDevice(Api::Context context, const Target& target, std::string_view lowering = {})
      : Device(target, format("{} {}", toolchain_id(target), lowering)), context_(context) {}

 private:
  std::unique_ptr<Executable> load(const Program& program, const std::string& key) const override {
    return std::make_unique<LoadedProgram<Api>>(compile_program(program, target(), key), context_);
  }

  Api::Context context_;
};

}  // namespace tile::gpu
