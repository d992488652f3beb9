#include "sim/bytecode.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "ir/bounds.h"
#include "ir/operations.h"
#include "ir/walk.h"
#include "sim/simulator.h"

namespace tile::sim {
namespace {

constexpr int64_t kMaxLocalBytes = 512 << 10;

// The integer type that a Word extends in the same way.
Scalar storage_of(Scalar scalar) {
  if (!is_float(scalar)) return scalar;
  if (is_float8(scalar)) return Scalar::U8;
  return scalar == Scalar::F64 ? Scalar::U64 : scalar == Scalar::F32 ? Scalar::U32 : Scalar::U16;
}

bool may_overflow(const Expr& expr) {
  if (expr->is_data || !is_index_type(expr->type.scalar)) return false;
  const Bounds range = bounds_of(expr->type.scalar);
  if (expr->bounds.min > range.min && expr->bounds.max < range.max) return false;
  if (expr->op == Op::Cast) return expr->args[0]->type.scalar == Scalar::I64;
  return expr->op == Op::Add || expr->op == Op::Sub || expr->op == Op::Mul || expr->op == Op::ShiftLeft;
}

class Assembler {
 public:
  Assembler(const Kernel& kernel, const Target& target, const ScalarValues& scalars,
            FunctionRef<int64_t(const BufferNode*)> global_address)
      : kernel_(kernel), target_(target), global_address_(global_address) {
    for (const auto& [variable, value] : scalars) variables_[variable] = {{constant(value)}, {}};
    for (const Buffer& buffer : buffers_in(kernel.body)) {
      if (buffer->scope != Scope::Local) continue;
      if (buffer->bytes() > kMaxLocalBytes) {
        throw SimulationError(format("in kernel {}: local buffer {} takes {} bytes, and a thread has at most {}",
                                     kernel.name, buffer->name, buffer->bytes(), kMaxLocalBytes));
      }
      const auto count = static_cast<int>(buffer->bytes() / byte_size(buffer->scalar));
      locals_[buffer.get()] = code_.locals.emplace_back(Local{buffer.get(), code_.end_of_locals, count});
      code_.end_of_locals += count;
    }
    code_.registers = next_ = code_.end_of_locals;
    walk(kernel.body, [&](const Stmt& stmt) {
      const auto* instruction = stmt.as<Instruction>();
      code_.has_warpgroup_products |= instruction != nullptr && instruction->opcode == Opcode::WarpgroupMma;
    });
  }

  Bytecode finish() {
    add_block(kernel_.body);
    return std::move(code_);
  }

 private:
  using Buffers = std::vector<const BufferNode*>;

  struct Binding {
    Registers registers;
    Buffers addressed;
  };

  Register constant(Word value) {
    const auto [entry, is_new] = constants_.try_emplace(value, -1 - static_cast<Register>(constants_.size()));
    if (is_new) code_.constants.insert(code_.constants.end(), target_.wave_size, value);
    return entry->second;
  }

  Registers allocate(int count) {
    Registers registers(count);
    std::iota(registers.begin(), registers.end(), next_);
    next_ += count;
    code_.registers = std::max(code_.registers, next_);
    return registers;
  }

  int here() const { return static_cast<int>(code_.steps.size()); }

  int emit(Step step) {
    step.stmt = stmt_;
    code_.steps.push_back(step);
    return here() - 1;
  }

  Register produce(Step step) {
    step.out = allocate(1)[0];
    emit(step);
    return step.out;
  }

  Register compute(Op op, Scalar scalar, Register a, Register b, Register c = 0) {
    return produce({.action = Action::Compute, .op = op, .scalar = scalar, .a = a, .b = b, .c = c});
  }

  Register convert(Scalar from, Scalar to, Register value) {
    return produce({.action = Action::Convert, .scalar = from, .result = to, .a = value});
  }

  void move(const Registers& to, const Registers& from) {
    for (size_t i = 0; i < to.size(); ++i) emit({.action = Action::Move, .out = to[i], .a = from[i]});
  }

  // Checks what `promise` says of its value, unless `known` implies it.
  Register checked(Register value, const Expr& promise, Bounds known) {
    const Bounds& bounds = promise->bounds;
    if (bounds.min > known.min || bounds.max < known.max || bounds.multiple_of > 1) {
      emit({.action = Action::CheckBounds, .a = value, .index = static_cast<int>(code_.promises.size())});
      code_.promises.push_back(promise);
    }
    return value;
  }

  void note_use(Action action, const Registers& locals) {
    if (!code_.has_warpgroup_products) return;
    emit({.action = action, .a = locals[0], .b = static_cast<Register>(locals.size())});
  }

  // Expressions

  Register scalar_value(const Expr& expr) {
    const Registers& registers = value(expr);
    ensure(registers.size() == 1, "a GPU's masks, conditions and indices are scalars");
    return registers[0];
  }

  const Registers& value(const Expr& expr) {
    if (const auto found = evaluated_.find(expr.get()); found != evaluated_.end()) return found->second;
    Registers registers = evaluate(expr);
    return evaluated_[expr.get()] = std::move(registers);
  }

  Registers evaluate(const Expr& expr) {
    const Scalar scalar = expr->type.scalar;
    const Bounds any_block = {0, std::numeric_limits<int32_t>::max()};
    switch (expr->op) {
      case Op::Constant: return {constant(is_float(scalar) ? from_real(scalar, expr->real) : expr->integer)};
      case Op::Variable: return binding(expr).registers;
      case Op::ThreadIndex: return {checked(kThreadIndex, expr, {0, kernel_.threads - 1})};
      case Op::WaveIndex: return {checked(kWaveIndex, expr, {0, (kernel_.threads - 1) / target_.wave_size})};
      case Op::BlockIndex: return {checked(kBlockIndex + static_cast<Register>(expr->integer), expr, any_block)};
      case Op::ClusterIndex: return {checked(kClusterIndex, expr, any_block)};
      case Op::ClusterRank: return {checked(kClusterRank, expr, {0, kernel_.cluster - 1})};
      case Op::Elected: emit({.action = Action::CheckWholeWave}); return {kElected};
      case Op::Load: return load(expr);
      case Op::AddressOf: return {address(expr)};
      case Op::Bitcast: return reinterpret(expr->args[0], expr->type);
      case Op::Splat: return Registers(expr->type.lanes, scalar_value(expr->args[0]));
      case Op::Slice: {
        const auto first = value(expr->args[0]).begin() + expr->integer;
        return {first, first + expr->type.lanes};
      }
      case Op::Concat: {
        Registers joined;
        for (const Expr& part : expr->args) joined.insert(joined.end(), value(part).begin(), value(part).end());
        return joined;
      }
      default: {
        Registers result(expr->type.lanes);
        for (int lane = 0; lane < expr->type.lanes; ++lane) result[lane] = elementwise(expr, lane);
        return result;
      }
    }
  }

  const Binding& binding(const Expr& variable) const { return variables_.at(variable.get()); }

  Register elementwise(const Expr& expr, int lane) {
    std::array<Register, 3> in = {};
    for (size_t i = 0; i < expr->args.size(); ++i) {
      const Registers& operand = value(expr->args[i]);
      in.at(i) = operand[operand.size() == 1 ? 0 : lane];
    }
    const Scalar scalar = expr->args[0]->type.scalar;
    if (may_overflow(expr)) {
      emit({.action = Action::CheckOverflow, .op = expr->op, .scalar = expr->type.scalar, .a = in[0], .b = in[1]});
    }
    if (expr->op == Op::Cast) {
      const bool widens = scalar == Scalar::I32 && expr->type.scalar == Scalar::I64;
      return widens ? in[0] : convert(scalar, expr->type.scalar, in[0]);
    }
    if ((expr->op == Op::Div || expr->op == Op::Mod) && is_index_type(scalar)) {
      if (const Word divisor = as_integer(expr->args[1]).value_or(0); is_power_of_two(static_cast<int64_t>(divisor))) {
        return expr->op == Op::Div ? compute(Op::ShiftRight, scalar, in[0], constant(std::countr_zero(divisor)))
                                   : compute(Op::And, scalar, in[0], constant(divisor - 1));
      }
    }
    return compute(expr->op, scalar, in[0], in[1], in[2]);
  }

  Registers reinterpret(const Expr& operand, Type type) {
    const Registers& source = value(operand);
    const int from_bits = byte_size(operand->type.scalar) * 8;
    const int to_bits = byte_size(type.scalar) * 8;
    Registers result;
    for (int first_bit = 0; first_bit < to_bits * type.lanes; first_bit += to_bits) {
      const int first = first_bit / from_bits;
      Register bits = compute(Op::ShiftRight, Scalar::I64, source[first], constant(first_bit % from_bits));
      for (int part = 1; part < to_bits / from_bits; ++part) {
        const int filled = part * from_bits;
        const Register low = compute(Op::And, Scalar::I64, bits, constant((Word{1} << filled) - 1));
        const Register high = compute(Op::ShiftLeft, Scalar::I64, source[first + part], constant(filled));
        bits = compute(Op::Or, Scalar::I64, low, high);
      }
      result.push_back(convert(Scalar::I64, storage_of(type.scalar), bits));
    }
    return result;
  }

  Register address(const Expr& expr) {
    const BufferNode* buffer = expr->buffer.get();
    const Scalar scalar = expr->type.scalar;
    const Register offset = compute(Op::Mul, scalar, scalar_value(expr->args[0]), constant(byte_size(buffer->scalar)));
    if (buffer->scope == Scope::Global) return compute(Op::Add, scalar, offset, constant(global_address_(buffer)));
    const Register block = compute(Op::Mul, scalar, kClusterRank, constant(kRankStride));
    return compute(Op::Add, scalar, compute(Op::Add, scalar, block, constant(kSharedBase + buffer->address)), offset);
  }

  // The registers behind an access to a local buffer, where they are known beforehand.
  std::optional<Registers> named_registers(const Buffer& buffer, const Expr& offset, const Expr& mask, int count) {
    const std::optional<int64_t> first = as_integer(offset);
    if (buffer->scope != Scope::Local || !first || !is_constant(mask, 1)) return std::nullopt;
    const Local& local = locals_.at(buffer.get());
    if (*first < 0 || *first + count > local.count) return std::nullopt;
    Registers registers(count);
    std::iota(registers.begin(), registers.end(), local.first + static_cast<Register>(*first));
    return registers;
  }

  void transfer(Action action, const Buffer& buffer, const Expr& offset, const Expr& mask, const Registers& values) {
    Transfer transfer = {.buffer = buffer.get(),
                         .bytes = buffer->scope == Scope::Global ? 0 : buffer->bytes(),
                         .first_local = buffer->scope == Scope::Local ? locals_.at(buffer.get()).first : 0,
                         .offset = scalar_value(offset),
                         .mask = scalar_value(mask),
                         .values = values};
    emit({.action = action, .index = static_cast<int>(code_.transfers.size())});
    code_.transfers.push_back(std::move(transfer));
  }

  Registers load(const Expr& expr) {
    if (const auto registers = named_registers(expr->buffer, expr->args[1], expr->args[0], expr->type.lanes)) {
      note_use(Action::ReadRegisters, *registers);
      return *registers;
    }
    Registers values = allocate(expr->type.lanes);
    transfer(Action::Load, expr->buffer, expr->args[1], expr->args[0], values);
    return values;
  }

  // The buffers whose addresses flow into a value.
  Buffers addressed(const Expr& expr) {
    Buffers buffers;
    const auto include = [&](const BufferNode* buffer) {
      if (std::ranges::find(buffers, buffer) == buffers.end()) buffers.push_back(buffer);
    };
    visit(expr, [&](const Expr& node) {
      if (node->op == Op::AddressOf) include(node->buffer.get());
      if (node->op == Op::Variable) std::ranges::for_each(binding(node).addressed, include);
    });
    return buffers;
  }

  // Statements

  void add_block(const Block& block) {
    const Stmt* parent = stmt_;
    for (const Stmt& stmt : block) {
      stmt_ = &stmt;
      evaluated_.clear();
      // A Let's registers outlive the statement; all others are free again after it.
      const auto* let = stmt.as<Let>();
      const Registers variable = allocate(let != nullptr ? let->variable->type.lanes : 0);
      const Register first_temporary = next_;
      if (let != nullptr) {
        move(variable, value(let->value));
        bind(let->variable, {variable, addressed(let->value)});
      } else if (const auto* store = stmt.as<Store>()) {
        add_store(*store);
      } else if (const auto* branch = stmt.as<If>()) {
        add_branch(*branch);
      } else if (const auto* loop = stmt.as<For>()) {
        add_loop(*loop);
      } else {
        add_call(std::get<Instruction>(stmt.node));
      }
      next_ = first_temporary;
    }
    stmt_ = parent;
  }

  void bind(const Expr& variable, Binding binding) {
    if (!is_float(variable->type.scalar)) {
      for (const Register value : binding.registers) checked(value, variable, bounds_of(variable->type.scalar));
    }
    variables_[variable.get()] = std::move(binding);
  }

  void add_store(const Store& store) {
    Registers values = value(store.value);
    const auto count = static_cast<int>(values.size());
    const auto is_local = [&](Register value) { return value >= kFirstLocal && value < code_.end_of_locals; };
    if (store.buffer->scope == Scope::Local && count > 1 && std::ranges::any_of(values, is_local)) {
      // The destination may overlap them.
      const Registers copies = allocate(count);
      move(copies, values);
      values = copies;
    }
    if (const auto registers = named_registers(store.buffer, store.indices[0], store.mask, count)) {
      note_use(Action::WriteRegisters, *registers);
      move(*registers, values);
    } else {
      transfer(Action::Store, store.buffer, store.indices[0], store.mask, values);
      if (!store.atomic) return;
      Transfer& update = code_.transfers.back();
      update.atomic = &*store.atomic;
      if (update.atomic->previous) update.previous = locals_.at(update.atomic->previous.get()).first;
    }
  }

  void add_branch(const If& branch) {
    const Register condition = scalar_value(branch.condition);
    emit({.action = Action::Push});
    const int narrow = emit({.action = Action::Narrow, .a = condition});
    add_block(branch.then);
    const int otherwise = emit({.action = Action::Otherwise});
    add_block(branch.otherwise);
    const int end = emit({.action = Action::Pop});
    code_.steps[narrow].index = otherwise;
    code_.steps[otherwise].index = end;
  }

  void add_loop(const For& loop) {
    const Scalar scalar = loop.variable->type.scalar;
    const Registers state = allocate(3);
    move(state, {scalar_value(loop.begin), scalar_value(loop.end), scalar_value(loop.step)});
    const Register counter = state[0];
    const Register step = state[2];
    emit({.action = Action::Push});
    const int head = here();
    Register goes_on = compute(Op::Less, scalar, counter, state[1]);
    if (loop.condition.defined()) {
      evaluated_.clear();
      goes_on = compute(Op::And, Scalar::Bool, goes_on, scalar_value(loop.condition));
    }
    const int test = emit({.action = Action::Narrow, .a = goes_on});
    if (as_integer(loop.step).value_or(0) <= 0) {
      checked(step, variable("the loop's step", scalar, {1, bounds_of(scalar).max}), bounds_of(scalar));
    }
    bind(loop.variable, {{counter}, addressed(loop.begin)});
    add_block(loop.body);
    emit({.action = Action::CheckOverflow, .op = Op::Add, .scalar = scalar, .a = counter, .b = step});
    emit({.action = Action::Compute, .op = Op::Add, .scalar = scalar, .out = counter, .a = counter, .b = step});
    emit({.action = Action::Jump, .index = head});
    const int end = emit({.action = Action::Pop});
    code_.steps[test].index = end;
  }

  void add_call(const Instruction& instruction) {
    const Opcode opcode = instruction.opcode;
    Call call = {.opcode = opcode};
    for (const Expr& input : instruction.inputs) {
      Operand& operand = call.inputs.emplace_back(Operand{value(input), input->type.scalar});
      if (const Buffers buffers = addressed(input); buffers.size() == 1) {
        operand.buffer = buffers[0];
        if (buffers[0]->scope == Scope::Shared) operand.buffer_bytes = buffers[0]->bytes();
      }
    }
    const bool tracks_its_registers =
        opcode == Opcode::WarpgroupMma || opcode == Opcode::WarpgroupFence || opcode == Opcode::WarpgroupWait;
    for (const Expr& output : instruction.outputs) {
      const auto registers = named_registers(output->buffer, output->args[1], output->args[0], output->type.lanes);
      if (!registers) {
        fail_at(stmt_->where, "the output of {} lies outside local buffer {}", name_of(opcode), output->buffer->name);
      }
      if (!tracks_its_registers) note_use(Action::WriteRegisters, *registers);
      call.outputs.push_back({*registers, output->type.scalar});
    }
    emit({.action = Action::Call, .index = static_cast<int>(code_.calls.size())});
    code_.calls.push_back(std::move(call));
  }

  const Kernel& kernel_;
  const Target& target_;
  FunctionRef<int64_t(const BufferNode*)> global_address_;
  Bytecode code_;
  const Stmt* stmt_ = nullptr;
  Register next_ = 0;
  std::unordered_map<Word, Register> constants_;
  std::unordered_map<const BufferNode*, Local> locals_;
  std::unordered_map<const ExprNode*, Binding> variables_;
  std::unordered_map<const ExprNode*, Registers> evaluated_;  // in the current statement
};

}  // namespace

Bytecode assemble(const Kernel& kernel, const Target& target, const ScalarValues& scalars,
                  FunctionRef<int64_t(const BufferNode*)> global_address) {
  return Assembler(kernel, target, scalars, global_address).finish();
}

}  // namespace tile::sim
