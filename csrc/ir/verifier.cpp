#include "ir/verifier.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "ir/bounds.h"
#include "ir/checks.h"
#include "ir/operations.h"
#include "ir/text.h"
#include "ir/walk.h"

namespace tile {
namespace {

class Verifier {
 public:
  Verifier(const Program& program, Stage stage) : program_(program), stage_(stage) {}

  void run() {
    for (const Expr& scalar : program_.scalars) bind(scalar);
    for (const Buffer& tensor : program_.tensors) declare(tensor);
    for (const Buffer& workspace : program_.workspaces) declare(workspace);
    for (const Kernel& kernel : program_.kernels) check_launch(kernel);
    if (program_.nonce.defined()) {
      if (program_.nonce->type != Scalar::I64) fail("the nonce must be i64, not {}", to_string(program_.nonce->type));
      bind(program_.nonce);
    }
    for (const Kernel& kernel : program_.kernels) check_body(kernel);
  }

 private:
  // Variables and expressions.

  void bind(const Expr& variable) {
    if (variable->op != Op::Variable) fail_at(where_, "{} is bound, but it is not a variable", print(variable));
    if (!visible_.insert(variable.get()).second) fail_at(where_, "{} is bound twice", variable->name);
    bound_.push_back(variable.get());
  }

  void scoped(FunctionRef<void()> body) {
    const size_t outer = bound_.size();
    body();
    for (; bound_.size() > outer; bound_.pop_back()) visible_.erase(bound_.back());
  }

  void check(const Expr& root) {
    if (!root.defined()) fail_at(where_, "an expression is missing");
    visit(root, [&](const Expr& node) {
      if (node->op == Op::Variable) check_visible(node);
      if (node->buffer) check(node->buffer);
      checks::node(node, where_, stage_);
    });
  }

  void check_visible(const Expr& variable) const {
    if (!visible_.contains(variable.get())) {
      fail_at(where_, "{} is not in scope. Bind it in an enclosing block, or list it among the program's scalars",
              variable->name);
    }
    if (stage_ == Stage::Thread && unpassed_.contains(variable.get())) {
      fail_at(where_, "{} is not among the kernel's scalars", variable->name);
    }
  }

  // Sizes, strides and grids are worked out before any launch.
  void check_size(const Expr& size, std::string_view owner) {
    const auto needs_device = [](const Expr& node) { return node->buffer || is_hardware_index(node->op); };
    if (!is_index_type(size->type) || contains(size, needs_device)) {
      fail("{}: {} must be an i32 or i64 that follows from the program's scalars", owner, print(size));
    }
    check(size);
  }

  // Buffers.

  void declare(const Buffer& buffer) {
    if (buffer->scope != Scope::Global) fail("{} is a tensor or a workspace, so it must be global", buffer->name);
    if (!globals_.insert(buffer.get()).second) fail("{} is declared twice", buffer->name);
    if (buffer->base) fail("{} is a tensor or a workspace, so it cannot be a view", buffer->name);
    check_global(buffer);
  }

  void check_global(const Buffer& buffer) {
    if (const Expr& outside = buffer->outside;
        outside.defined() && (outside->op != Op::Constant || outside->type != buffer->scalar)) {
      fail("outside {}, reads must give a constant of {}, not {}", buffer->name, name_of(buffer->scalar),
           print(outside));
    }
    if (buffer->strides.size() != buffer->shape.size()) {
      fail("{} has {} dimensions but {} strides", buffer->name, buffer->rank(), buffer->strides.size());
    }
    for (const Expr& size : buffer->shape) check_size(size, buffer->name);
    for (const Expr& stride : buffer->strides) check_size(stride, buffer->name);
    if (!is_power_of_two(buffer->alignment)) {
      fail("the alignment of {} must be a power of two, not {}", buffer->name, buffer->alignment);
    }
  }

  void check_declared(const Buffer& buffer) const {
    if (!globals_.contains(buffer.get())) {
      fail_at(where_, "{} is neither a tensor nor a workspace of the program", buffer->name);
    }
  }

  void check(const Buffer& buffer) {
    if (!buffer) fail_at(where_, "a buffer is missing");
    if (!checked_.insert(buffer.get()).second) return;
    if (buffer->base) return check_view(buffer);
    if (buffer->scope != Scope::Global) return check_on_chip(*buffer);
    if (buffer->is_absolute()) return check_global(buffer);
    check_declared(buffer);
    if (stage_ == Stage::Thread && !std::ranges::contains(kernel_->pointers, buffer)) {
      fail_at(where_, "{} is not among the kernel's pointers", buffer->name);
    }
  }

  void check_view(const Buffer& view) {
    const Buffer& base = view->base;
    if (stage_ != Stage::Tile || base->base || base->scope != view->scope) {
      fail_at(where_, "{} must be in tile IR, and in the scope of {}, which must not itself be a view", view->name,
              base->name);
    }
    check(base);
    if (view->scope == Scope::Global) {
      check_global(view);
    } else {
      check_on_chip(*view);
    }
    if (view->scalar != base->scalar && (view->scalar == Scalar::Bool || base->scalar == Scalar::Bool)) {
      fail_at(where_, "{} views {} as {}, but only a bool can be seen as a bool", view->name, name_of(base->scalar),
              name_of(view->scalar));
    }
    const auto bytes = [](const Buffer& buffer) {
      Expr size = constant(Scalar::I64, byte_size(buffer->scalar));
      for (const Expr& extent : buffer->shape) size = size * extent;
      return size;
    };
    if (is_constant(equal(bytes(view), bytes(base)), 0)) {
      fail_at(where_, "{} has {} bytes, but {}, which it views, has {}", view->name,
              print(cast(Scalar::I32, bytes(view))), base->name, print(cast(Scalar::I32, bytes(base))));
    }
  }

  void check_on_chip(const BufferNode& buffer) const {
    if (buffer.outside.defined()) fail_at(where_, "{} is on chip, so it cannot be read outside its shape", buffer.name);
    for (const Expr& size : buffer.shape) {
      if (as_integer(size).value_or(0) < 1) {
        fail_at(where_, "{} is on chip, so its sizes must be positive constants, not {}", buffer.name, print(size));
      }
    }
    if (buffer.scope == Scope::Fragment && stage_ >= Stage::Scalar) {
      fail_at(where_, "{} is a fragment, but tiles have been lowered", buffer.name);
    }
    if (buffer.scope != Scope::Local) {
      check_layout(buffer.name, buffer.layout, buffer.constant_shape(), buffer.scope == Scope::Shared);
    }
    if (buffer.scope == Scope::Shared && stage_ == Stage::Thread &&
        (buffer.address < 0 || buffer.address + buffer.bytes() > kernel_->shared_bytes)) {
      fail_at(where_, "{} takes {} bytes from address {}, but the kernel has {} bytes of shared memory", buffer.name,
              buffer.bytes(), buffer.address, kernel_->shared_bytes);
    }
  }

  void check_layout(std::string_view owner, const std::optional<Layout>& layout, const Shape& shape,
                    bool is_memory) const {
    if (!layout) {
      if (stage_ == Stage::LaidOut) fail_at(where_, "{} has no layout", owner);
      return;
    }
    if (layout->shape() != shape) {
      fail_at(where_, "{} is {}, but its layout is {}", owner, shape_text(shape), shape_text(layout->shape()));
    }
    const auto fits = [&](const Digit& digit) { return (digit.axis == Axis::Offset) == is_memory; };
    if (!std::ranges::all_of(layout->digits(), fits)) {
      fail_at(where_, "{} needs a layout of {}, not {}", owner, is_memory ? "offsets" : "registers and threads",
              print(*layout));
    }
  }

  // Statements.

  void check(const Block& block) {
    ++depth_;
    scoped([&] {
      for (const Stmt& stmt : block) check(stmt);
    });
    --depth_;
  }

  void check(const Stmt& stmt) {
    where_ = stmt.where;
    if (const std::string_view operation = checks::tile_operation_name(stmt); !operation.empty()) {
      if (stage_ >= Stage::Scalar) fail_at(where_, "{}: a tile operation remains after tiles were lowered", operation);
      if (in_parallel_) {
        fail_at(where_, "{}: a parallel loop may hold only scalar statements. Move this out of the loop", operation);
      }
    }
    for_each_expr(stmt, [&](const Expr& expr) { check(expr); });
    std::visit([&](const auto& node) { check_node(node); }, stmt.node);
  }

  void check_node(const Let& let) {
    bind(let.variable);
    if (let.variable->type != let.value->type) {
      fail_at(where_, "{} is {}, but its value is {}", let.variable->name, to_string(let.variable->type),
              to_string(let.value->type));
    }
  }

  void check_node(const Store& store) {
    check(store.buffer);
    checks::access(store.buffer, store.indices, store.mask, store.value->type.lanes, where_, stage_);
    if (store.value->type.scalar != store.buffer->scalar) {
      fail_at(where_, "{} holds {}, but the value stored is {}", store.buffer->name, name_of(store.buffer->scalar),
              to_string(store.value->type));
    }
    if (store.atomic) check_atomic(store, *store.atomic);
  }

  void check_atomic(const Store& store, const Atomic& atomic) {
    const Buffer& buffer = store.buffer;
    const Op op = atomic.combine;
    if (buffer->scope != Scope::Global && buffer->scope != Scope::Shared) {
      fail_at(where_, "atomic: {} lives in registers. Use a global or a shared buffer", buffer->name);
    }
    const bool combines = (op == Op::Add || (op >= Op::Min && op <= Op::Xor)) && accepts(op, buffer->scalar);
    if ((!combines && op != Op::Exchange) || buffer->scalar == Scalar::Bool || is_float8(buffer->scalar)) {
      fail_at(where_, "atomic: there is no {} of {}", name_of(op), name_of(buffer->scalar));
    }
    if (store.may_defer) fail_at(where_, "atomic: the update of {} cannot be deferred", buffer->name);
    const Buffer& previous = atomic.previous;
    if (!previous) return;
    check(previous);
    if (previous->scope != Scope::Local || previous->base || store.value->type != previous->scalar ||
        previous->constant_shape() != Shape{1}) {
      fail_at(where_, "atomic: {} must be a local buffer of one {}", previous->name, to_string(store.value->type));
    }
  }

  void check_node(const Jump& jump) const {
    const char* name = jump.leaves_loop ? "break" : "continue";
    if (stage_ != Stage::Tile) fail_at(where_, "{}: a jump remains after jumps were lowered", name);
    if (serial_loops_ > 0 || (in_parallel_ && !jump.leaves_loop)) return;
    fail_at(where_, "{}: {}", name,
            in_parallel_ ? "the points of a parallel loop have no order, so none can end it" : "there is no loop here");
  }

  void check_node(const If& branch) {
    if (branch.condition->type != Scalar::Bool) {
      fail_at(where_, "if: the condition must be a bool, not {}", to_string(branch.condition->type));
    }
    check(branch.then);
    check(branch.otherwise);
  }

  void check_node(const For& loop) {
    const Type type = loop.variable->type;
    if (!checks::is_index(type) || loop.begin->type != type || loop.end->type != type || loop.step->type != type) {
      fail_at(where_, "for: the counter, its bounds and its step must have one integer type, not {}, {}, {} and {}",
              to_string(type), to_string(loop.begin->type), to_string(loop.end->type), to_string(loop.step->type));
    }
    if (loop.step->bounds.max < 1) fail_at(where_, "for: the step must be positive, not {}", print(loop.step));
    if (stage_ == Stage::Thread && loop.kind != LoopKind::Serial)
      fail_at(where_, "for: thread IR has only serial loops");
    if (loop.kind == LoopKind::Vectorized &&
        (!is_constant(loop.begin, 0) || !as_integer(loop.end) || !is_constant(loop.step, 1))) {
      fail_at(where_, "for: a vectorized loop runs from 0 to a constant by 1, not from {} to {} by {}",
              print(loop.begin), print(loop.end), print(loop.step));
    }
    if (loop.tickets && (loop.tickets->scope != Scope::Global || loop.tickets->scalar != Scalar::I32 ||
                         loop.tickets->rank() != 1 || !same(loop.begin, block_index()))) {
      fail_at(where_, "for: tickets are a global i32[1], in a loop that starts at the block's index");
    }
    const auto reads_memory = [](const Expr& node) { return node->buffer && node->buffer->scope != Scope::Local; };
    if (loop.condition.defined() && (loop.kind != LoopKind::Serial || loop.condition->type != Scalar::Bool ||
                                     contains(loop.condition, reads_memory))) {
      fail_at(where_, "for: only a serial loop has a condition, which is a bool that reads only local buffers");
    }
    scoped([&] {
      bind(loop.variable);
      ++serial_loops_;
      check(loop.body);
      --serial_loops_;
    });
  }

  void check_node(const Instruction& instruction) {
    for (const Expr& output : instruction.outputs) check(output);
    checks::instruction(instruction, *kernel_, where_, stage_);
  }

  void check_node(const Parallel& loop) {
    if (loop.variables.size() != loop.extents.size() ||
        std::ranges::any_of(loop.extents, [](int64_t extent) { return extent < 1; })) {
      fail_at(where_, "parallel: {} variables need as many positive extents, not {}", loop.variables.size(),
              shape_text(loop.extents));
    }
    check_layout("this parallel loop", loop.layout, loop.extents, false);
    scoped([&] {
      for (const Expr& variable : loop.variables) {
        bind(variable);
        if (!checks::is_index(variable->type)) fail_at(where_, "parallel: {} must be an integer", variable->name);
      }
      in_parallel_ = true;
      const int outer_loops = std::exchange(serial_loops_, 0);
      check(loop.body);
      serial_loops_ = outer_loops;
      in_parallel_ = false;
    });
  }

  template <class Operation>
  void check_operation(const Operation& operation, const std::vector<Buffer>& buffers) {
    for (const Buffer& buffer : buffers) check(buffer);
    checks::tile_operation(operation, where_);
  }

  void check_node(const Copy& copy) { check_operation(copy, {copy.source.buffer, copy.destination.buffer}); }
  void check_node(const Gemm& gemm) { check_operation(gemm, {gemm.a.buffer, gemm.b.buffer, gemm.c}); }

  void check_node(const GemmWait& wait) {
    if (wait.accumulator) check(wait.accumulator);
    check_operation(wait, {});
  }

  void check_node(const Reduce& reduce) {
    if (reduce.scratch) check(reduce.scratch);
    check_operation(reduce, {reduce.source, reduce.destination});
  }

  void check_node(const Roles& roles) {
    if (stage_ == Stage::Thread) fail_at(where_, "roles: thread IR has conditions in their place");
    if (depth_ != 1) fail_at(where_, "roles: only the top level of a kernel may be split into roles");
    int64_t threads = 0;
    for (const Role& role : roles.roles) {
      if (role.threads < 1) fail_at(where_, "roles: a role needs at least one thread, not {}", role.threads);
      threads += role.threads;
    }
    if (threads != kernel_->threads) {
      fail_at(where_, "roles: the roles have {} threads in all, but the kernel has {}", threads, kernel_->threads);
    }
    for (const Role& role : roles.roles) check(role.body);
  }

  // Kernels.

  void check_launch(const Kernel& kernel) {
    const std::string owner = "kernel " + kernel.name;
    if (kernel.threads < 1 || kernel.cluster < 1 || kernel.blocks_per_unit < 1 || kernel.shared_bytes < 0) {
      fail(
          "{}: threads ({}), cluster ({}) and blocks_per_unit ({}) must be positive, and shared_bytes ({}) not "
          "negative",
          owner, kernel.threads, kernel.cluster, kernel.blocks_per_unit, kernel.shared_bytes);
    }
    for (const Expr& size : kernel.grid) check_size(size, owner);
    if (const std::optional<int64_t> blocks = as_integer(kernel.grid[0]); blocks && *blocks % kernel.cluster != 0) {
      fail("{}: clusters of {} do not divide a grid of {} blocks", owner, kernel.cluster, *blocks);
    }
    for (const Buffer& pointer : kernel.pointers) check_declared(pointer);
    for (const TensorMap& map : kernel.tensor_maps) {
      check_declared(map.buffer);
      const auto is_dim = [&](int dim) { return dim >= 0 && dim < map.buffer->rank(); };
      if (map.dims.empty() || map.dims.size() != map.box.size() || !std::ranges::all_of(map.dims, is_dim)) {
        fail("{}: a tensor map must name a dimension of {} for each extent of its {} box", owner, map.buffer->name,
             shape_text(map.box));
      }
    }
  }

  void check_body(const Kernel& kernel) {
    kernel_ = &kernel;
    where_ = {};
    checked_.clear();
    unpassed_.clear();
    for (const Expr& scalar : kernel.scalars) check(scalar);
    unpassed_ = visible_;
    for (const Expr& scalar : kernel.scalars) unpassed_.erase(scalar.get());
    check(kernel.body);
    if (stage_ >= Stage::Scalar) return;
    checks::collective_control_flow(kernel.body);
    checks::asynchronous_products(kernel.body);
  }

  const Program& program_;
  Stage stage_;
  const Kernel* kernel_ = nullptr;
  Location where_;
  int depth_ = 0;
  bool in_parallel_ = false;
  int serial_loops_ = 0;  // around the statement, inside any parallel one
  std::vector<const ExprNode*> bound_;
  std::unordered_set<const ExprNode*> visible_;
  std::unordered_set<const ExprNode*> unpassed_;  // the program's scalars that are not the kernel's
  std::unordered_set<const BufferNode*> globals_;
  std::unordered_set<const BufferNode*> checked_;
};

}  // namespace

void verify(const Program& program, Stage stage) { Verifier(program, stage).run(); }

}  // namespace tile
