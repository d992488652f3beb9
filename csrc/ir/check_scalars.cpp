#include <algorithm>

#include "ir/checks.h"
#include "ir/operations.h"
#include "ir/text.h"

namespace tile::checks {
namespace {

bool is_mask(Type type, int lanes) { return type == Scalar::Bool || type == Type(Scalar::Bool, lanes); }

bool is_well_typed(const ExprNode& node) {
  const Exprs& args = node.args;
  if (node.op == Op::Concat) {
    int lanes = 0;
    for (const Expr& part : args) lanes += part->type.lanes;
    return lanes == node.type.lanes &&
           std::ranges::all_of(args, [&](const Expr& part) { return part->type.scalar == node.type.scalar; });
  }
  if (args.size() != arity(node.op)) return false;
  const Type first = args[0]->type;
  switch (node.op) {
    case Op::Cast: return first.lanes == node.type.lanes;
    case Op::Bitcast: return first.bytes() == node.type.bytes();
    case Op::Select: return is_mask(first, node.type.lanes) && args[1]->type == node.type && args[2]->type == node.type;
    case Op::Splat: return first == node.type.scalar;
    case Op::Slice:
      return first.scalar == node.type.scalar && node.integer >= 0 && node.integer + node.type.lanes <= first.lanes;
    default:
      return accepts(node.op, first.scalar) && !is_narrow_float(first.scalar) &&
             std::ranges::all_of(args, [&](const Expr& arg) { return arg->type == first; }) &&
             node.type == (is_comparison(node.op) ? Type(Scalar::Bool, first.lanes) : first);
  }
}

constexpr int kAny = std::numeric_limits<int>::max();

// One letter for each input: 'C' must be a constant, 'M' the number of a tensor map, and 'x' may be anything.
struct Signature {
  std::string_view inputs;
  int min_outputs = 0;
  int max_outputs = 0;
  bool takes_coordinates = false;
  bool takes_members = false;
};

Signature signature_of(Opcode opcode) {
  switch (opcode) {
    case Opcode::WaveBarrier: return {.takes_members = true};
    case Opcode::PeerFence:
    case Opcode::GridBarrier:
    case Opcode::Print:
    case Opcode::Abort:
    case Opcode::CopyAsyncCommit:
    case Opcode::MbarrierInitFence:
    case Opcode::BulkCommit:
    case Opcode::AsyncProxyFence:
    case Opcode::WarpgroupCommit:
    case Opcode::AwaitPredecessor:
    case Opcode::ReleaseSuccessor: return {""};
    case Opcode::ClusterBarrier:
    case Opcode::CopyAsyncWait: return {"C"};
    case Opcode::BulkWait:
    case Opcode::SetRegisters: return {"CC"};
    case Opcode::MbarrierArrive: return {"x"};
    case Opcode::Barrier:
    case Opcode::BarrierArrive:
    case Opcode::MbarrierInit:
    case Opcode::MbarrierExpectOnly:
    case Opcode::MbarrierExpect: return {"xC"};
    case Opcode::MbarrierArrivePeer:
    case Opcode::MbarrierWait:
    case Opcode::Signal:
    case Opcode::AwaitSignal: return {"xx"};
    case Opcode::ShuffleXor:
    case Opcode::LoadMatrix: return {"xC", 1, 1};
    case Opcode::Ballot: return {"x", 1, 1, false, true};
    case Opcode::ActiveLanes: return {"", 1, 1};
    case Opcode::Shuffle: return {"xx", 1, 1, false, true};
    case Opcode::StorePeer: return {"xxx"};
    case Opcode::LoadPeer: return {"xx", 1, 1};
    case Opcode::Mma: return {"CCCxx", 1, 1};
    case Opcode::StoreMatrix: return {"xxC"};
    case Opcode::CopyAsync: return {"xxCx"};
    case Opcode::PrefetchTensorMap: return {"M"};
    case Opcode::BulkLoad: return {"MxxC", 0, 0, true};
    case Opcode::BulkPrefetch: return {"M", 0, 0, true};
    case Opcode::BulkAdd:
    case Opcode::BulkStore: return {"Mx", 0, 0, true};
    case Opcode::WarpgroupFence: return {"", 0, kAny};
    case Opcode::WarpgroupMma: return {"CxxxCC", 1, 1};
    case Opcode::WarpgroupWait: return {"C", 0, kAny};
  }
  internal_error("an unknown opcode");
}

// Of the instructions that kernels in tile IR have use for.
bool has_right_types(const Instruction& instruction) {
  const Exprs& in = instruction.inputs;
  const Exprs& out = instruction.outputs;
  const auto is_scalar = [](const Expr& expr) { return expr->type.lanes == 1; };
  switch (instruction.opcode) {
    case Opcode::Shuffle: return is_scalar(in[0]) && out[0]->type == in[0]->type && in[1]->type == Scalar::I32;
    case Opcode::Ballot: return in[0]->type == Scalar::Bool && out[0]->type == Scalar::U64;
    case Opcode::ActiveLanes: return out[0]->type == Scalar::U64;
    case Opcode::StorePeer:
    case Opcode::Print:
    case Opcode::Abort: return std::ranges::all_of(in, is_scalar);
    default: return true;
  }
}

}  // namespace

void access(const Buffer& buffer, const Exprs& indices, const Expr& mask, int lanes, Location where, Stage stage) {
  const int wanted = stage == Stage::Thread ? 1 : buffer->rank();
  if (std::ssize(indices) != wanted) {
    fail_at(where, "{} takes {} {}{}, not {}", buffer->name, wanted, wanted == 1 ? "index" : "indices",
            stage == Stage::Thread ? " in thread IR" : "", indices.size());
  }
  for (const Expr& index : indices) {
    const bool needs_i64 = stage == Stage::Thread && buffer->scope == Scope::Global;
    if (needs_i64 ? index->type != Scalar::I64 : !is_index(index->type)) {
      fail_at(where, "an index of {} must be {}, but {} is {}", buffer->name, needs_i64 ? "i64" : "an integer",
              print(index), to_string(index->type));
    }
  }
  if (!is_mask(mask->type, lanes)) {
    fail_at(where, "the mask of an access to {} must be one bool, or one for each of {} lanes, not {}", buffer->name,
            lanes, to_string(mask->type));
  }
}

void node(const Expr& expr, Location where, Stage stage) {
  if (expr->op < Op::Load) return;
  if (expr->op == Op::AddressOf) {
    if (expr->buffer->scope != Scope::Global && expr->buffer->scope != Scope::Shared) {
      fail_at(where, "{} lives in registers, so it has no address", expr->buffer->name);
    }
    return access(expr->buffer, expr->args, true, 1, where, stage);
  }
  if (expr->op == Op::Load) {
    if (expr->type.scalar != expr->buffer->scalar) {
      fail_at(where, "{} holds {}, but is loaded as {}", expr->buffer->name, name_of(expr->buffer->scalar),
              to_string(expr->type));
    }
    const Exprs indices(expr->args.begin() + 1, expr->args.end());
    return access(expr->buffer, indices, expr->args[0], expr->type.lanes, where, stage);
  }
  if (is_well_typed(*expr.get())) return;
  std::string types;
  for (const Expr& arg : expr->args) types += (types.empty() ? "" : ", ") + to_string(arg->type);
  fail_at(where, "{} cannot take ({}) and give {}, in {}", name_of(expr->op), types, to_string(expr->type),
          print(expr));
}

void instruction(const Instruction& instruction, const Kernel& kernel, Location where, Stage stage) {
  const std::string_view name = name_of(instruction.opcode);
  const Signature signature = signature_of(instruction.opcode);
  const Exprs& inputs = instruction.inputs;
  size_t wanted = signature.inputs.size();
  if (signature.inputs.starts_with('M') && !inputs.empty()) {
    const int64_t map = as_integer(inputs[0]).value_or(-1);
    if (map < 0 || map >= std::ssize(kernel.tensor_maps)) {
      fail_at(where, "{}: {} is not one of the kernel's {} tensor maps", name, print(inputs[0]),
              kernel.tensor_maps.size());
    }
    if (signature.takes_coordinates) wanted += kernel.tensor_maps[map].dims.size();
  }
  if (signature.takes_members && inputs.size() == wanted + 1 && inputs.back()->type == Scalar::U32) ++wanted;
  const bool is_message = instruction.opcode == Opcode::Print || instruction.opcode == Opcode::Abort;
  if (is_message) wanted = inputs.size();
  if (instruction.text.size() != (is_message ? wanted + 1 : 0)) {
    fail_at(where, "{} takes {} pieces of text, not {}", name, is_message ? wanted + 1 : 0, instruction.text.size());
  }
  if (inputs.size() != wanted) fail_at(where, "{} takes {} inputs, not {}", name, wanted, inputs.size());
  const auto outputs = std::ssize(instruction.outputs);
  if (outputs < signature.min_outputs || outputs > signature.max_outputs) {
    fail_at(where, "{} has {} outputs, not {}", name, signature.max_outputs, outputs);
  }
  if (!has_right_types(instruction)) fail_at(where, "{}: an operand has the wrong type", name);

  // Until loops are unrolled, a counter may stand for a constant.
  const auto is_fixed = [&](const Expr& expr) { return stage != Stage::Thread || expr->op == Op::Constant; };
  for (size_t i = 0; i < signature.inputs.size(); ++i) {
    if (signature.inputs[i] == 'C' && !is_fixed(inputs[i])) {
      fail_at(where, "{}: input {} must be a constant, not {}", name, i, print(inputs[i]));
    }
  }
  for (const Expr& output : instruction.outputs) {
    if (output->op != Op::Load || output->buffer->scope != Scope::Local || !is_fixed(output->args.back())) {
      fail_at(where, "{}: an output must be a local buffer at a constant index, not {}", name, print(output));
    }
  }
}

}  // namespace tile::checks
