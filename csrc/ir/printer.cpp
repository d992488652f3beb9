#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <unordered_map>
#include <utility>

#include "ir/syntax.h"
#include "ir/text.h"

namespace tile {
namespace {

// A shared subexpression of at most this many nodes reads better repeated than labelled.
constexpr int kRepeatedNodes = 12;

bool fits_in(const Expr& expr, int& nodes) {
  --nodes;
  return nodes >= 0 && std::ranges::all_of(expr->args, [&](const Expr& arg) { return fits_in(arg, nodes); });
}

bool is_small(const Expr& expr) {
  int nodes = kRepeatedNodes;
  return fits_in(expr, nodes);
}

bool is_true(const Expr& expr) { return expr->type == Scalar::Bool && is_constant(expr, 1); }
bool is_i32(const Expr& expr, int64_t value) { return expr->type == Scalar::I32 && is_constant(expr, value); }

const syntax::Infix* infix_of(const Expr& expr) {
  for (const syntax::Infix& infix : syntax::kInfix) {
    if (infix.op == expr->op && (!infix.on_bool || expr->type.scalar == Scalar::Bool)) return &infix;
  }
  return nullptr;
}

bool prints_by_name_alone(const Region& region) {
  if (region.origin.size() != region.buffer->shape.size()) return false;
  return std::ranges::all_of(region.origin, [](const Expr& origin) { return is_i32(origin, 0); }) &&
         std::ranges::equal(region.buffer->shape, region.extents, is_constant);
}

// Gives each node in scope a name of its own: its hint cut down to an identifier, then "hint.1", "hint.2" ...
class Names {
 public:
  Names() {
    for (const std::string_view word : syntax::kReservedWords) in_use_[std::string(word)] = 1;
  }

  const std::string* find(const void* node) const {
    const auto found = names_.find(node);
    return found == names_.end() ? nullptr : &found->second;
  }

  const std::string& bind(const void* node, std::string name) {
    const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
    for (char& c : name) {
      if (!is_digit(c) && (c < 'a' || c > 'z') && (c < 'A' || c > 'Z')) c = '_';
    }
    if (name.empty() || is_digit(name[0])) name.insert(0, "_");
    int& count = in_use_[name];
    if (count > 0) name += '.' + std::to_string(count);
    ++count;
    bound_.emplace_back(node, &count);
    return names_[node] = std::move(name);
  }

  size_t open_scope() const { return bound_.size(); }
  void close_scope(size_t scope) {
    for (; bound_.size() > scope; bound_.pop_back()) {
      names_.erase(bound_.back().first);
      --*bound_.back().second;
    }
  }

 private:
  std::unordered_map<const void*, std::string> names_;
  std::unordered_map<std::string, int> in_use_;
  std::vector<std::pair<const void*, int*>> bound_;
};

class Printer {
 public:
  explicit Printer(PrintOptions options) : options_(options) {}

  template <class Item>
  std::string text_of(const Item& item) && {
    put(item);
    return std::move(out_);
  }

 private:
  template <class First, class Second, class... Rest>
  void put(const First& first, const Second& second, const Rest&... rest) {
    put(first);
    put(second, rest...);
  }

  void put(std::string_view text) { out_ += text; }
  void put(Type type) { put(to_string(type)); }

  template <class Number>
    requires std::is_arithmetic_v<Number>
  void put(Number number) {
    std::array<char, 32> digits{};
    out_.append(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr);
  }

  template <class Items, class Each>
  void put_separated(const Items& items, const Each& each) {
    std::string_view separator;
    for (const auto& item : items) {
      put(std::exchange(separator, ", "));
      each(item);
    }
  }

  template <class Item>
  void put(const std::vector<Item>& items) {
    put("[");
    put_separated(items, [&](const Item& item) { put(item); });
    put("]");
  }

  void put_flag(std::string_view name, bool is_set) {
    if (is_set) put(" ", name);
  }

  void put_option(std::string_view name, int64_t value, int64_t implied) {
    if (value != implied) put(" ", name, " ", value);
  }

  void put_quoted(std::string_view text) {
    put("\"");
    for (const char c : text) {
      if (c >= ' ' && c <= '~' && c != '"' && c != '\\') {
        out_ += c;
      } else {
        put(format("\\x{:02x}", static_cast<unsigned char>(c)));
      }
    }
    put("\"");
  }

  // Expressions.

  void put(const Expr& root) {
    if (!root.defined()) return put("<absent>");
    if (!shared_.empty()) shared_ = {};
    labels_ = 0;
    count_uses(root);
    put_operand(root, 0);
  }

  void count_uses(const Expr& expr) {
    if (is_small(expr) || ++shared_[expr.get()].uses > 1) return;
    for (const Expr& arg : expr->args) count_uses(arg);
  }

  void put_operand(const Expr& expr, int precedence) {
    const auto found = shared_.find(expr.get());
    if (found == shared_.end() || found->second.uses == 1) return put_node(expr, precedence);
    int& label = found->second.label;
    if (label != 0) return put("#", label);
    label = ++labels_;
    put("(#", label, " = ");
    put_node(expr, 0);
    put(")");
  }

  void put_operands(const Exprs& args, size_t first) {
    for (size_t i = first; i < args.size(); ++i) {
      if (i > first) put(", ");
      put_operand(args[i], 0);
    }
  }

  void put_node(const Expr& expr, int precedence) {
    if (const syntax::Infix* infix = infix_of(expr)) return put_infix(expr, *infix, precedence);
    if (is_hardware_index(expr->op)) return put_hardware_index(expr);
    switch (expr->op) {
      case Op::Constant: return put_constant(expr);
      case Op::Variable: {
        const std::string* name = variables_.find(expr.get());
        return put(name != nullptr ? *name : variables_.bind(expr.get(), expr->name));
      }
      case Op::Load: return put_load(expr);
      case Op::AddressOf:
        put("&", expr->buffer, "[");
        put_operands(expr->args, 0);
        return put("]");
      case Op::Not: put("!"); return put_operand(expr->args[0], syntax::kUnaryPrecedence);
      default: return put_call(expr);
    }
  }

  void put_infix(const Expr& expr, const syntax::Infix& infix, int precedence) {
    // Few people remember how bitwise operators bind.
    const bool is_bitwise = infix.op >= Op::And && infix.op <= Op::ShiftRight && !infix.on_bool;
    const bool enclose = infix.precedence < precedence || (is_bitwise && precedence > 0);
    if (enclose) put("(");
    put_operand(expr->args[0], is_bitwise ? syntax::kUnaryPrecedence : infix.precedence);
    put(" ", infix.symbol, " ");
    put_operand(expr->args[1], is_bitwise ? syntax::kUnaryPrecedence : infix.precedence + 1);
    if (enclose) put(")");
  }

  void put_call(const Expr& expr) {
    put(expr->op == Op::Cast ? name_of(expr->type.scalar) : name_of(expr->op), "(");
    put_operands(expr->args, 0);
    if (expr->op == Op::Bitcast) put(", ", expr->type);
    if (expr->op == Op::Slice) put(", ", expr->integer);
    if (expr->op == Op::Slice || expr->op == Op::Splat) put(", ", expr->type.lanes);
    put(")");
  }

  void put_load(const Expr& load) {
    put(load->buffer, "[");
    put_operands(load->args, 1);
    put_option("lanes", load->type.lanes, 1);
    if (!is_true(load->args[0])) {
      put(" if ");
      put_operand(load->args[0], 0);
    }
    put("]");
  }

  void put_hardware_index(const Expr& index) {
    const bool is_counted = index->op == Op::ThreadIndex || index->op == Op::WaveIndex || index->op == Op::ClusterRank;
    put(name_of(index->op), "(");
    if (index->op == Op::BlockIndex) put(index->integer);
    if (is_counted || index->bounds != syntax::hardware_bounds(index->op, 0)) {
      put(index->op == Op::BlockIndex ? ", " : "", index->bounds.min, "..", index->bounds.max);
      put_option("by", index->bounds.multiple_of, 1);
    }
    put(")");
  }

  void put_constant(const Expr& constant) {
    const Scalar scalar = constant->type.scalar;
    if (scalar == Scalar::Bool) return put(constant->integer != 0 ? "true" : "false");
    if (is_float(scalar)) {
      put_real(scalar, constant->real);
    } else {
      put(constant->integer);
    }
    const bool looks_typed = scalar == Scalar::I32 || (scalar == Scalar::F32 && std::isfinite(constant->real));
    if (!looks_typed) put("'", name_of(scalar));
  }

  // The shortest digits that read back exactly. A NaN with a sign or a payload is given by its bits as an f64.
  void put_real(Scalar scalar, double value) {
    if (std::isnan(value)) {
      const auto bits = std::bit_cast<uint64_t>(value);
      const bool is_plain = bits == std::bit_cast<uint64_t>(std::numeric_limits<double>::quiet_NaN());
      return put(is_plain ? "nan" : format("{:#x}", bits));
    }
    const size_t start = out_.size();
    if (scalar == Scalar::F64) {
      put(value);
    } else {
      put(static_cast<float>(value));
    }
    if (std::isfinite(value) && out_.find_first_of(".e", start) == std::string::npos) put(".0");
  }

  // Declarations.

  void bind(const Expr& variable, const std::optional<syntax::Facts>& implied) {
    put(variables_.bind(variable.get(), variable->name));
    if (implied == syntax::facts_of(variable)) return;
    const syntax::Facts plain = syntax::facts_of_type(variable->type);
    const Bounds& bounds = variable->bounds;
    put(": ", variable->type);
    if (bounds.min != plain.bounds.min || bounds.max != plain.bounds.max) put(" in ", bounds.min, "..", bounds.max);
    put_option("by", bounds.multiple_of, 1);
    put_flag(variable->is_data ? "data" : "index", variable->is_data != plain.is_data);
  }

  void put(const Buffer& buffer) {
    if (!buffer) return put("<absent>");
    if (const std::string* name = buffers_.find(buffer.get())) return put(*name);
    if (buffer->base && buffers_.find(buffer->base.get()) == nullptr) {
      undeclared_.push_back(buffer->base);
      buffers_.bind(buffer->base.get(), buffer->base->name);
    }
    undeclared_.push_back(buffer);
    put(buffers_.bind(buffer.get(), buffer->name));
  }

  void declare(std::string_view keyword, const Buffer& buffer) {
    put(keyword, " ", buffer, ": ", name_of(buffer->scalar), buffer->shape);
    if (buffer->scope == Scope::Global || !buffer->strides.empty()) put(" strides ", buffer->strides);
    put_option("align", buffer->alignment, syntax::default_alignment(buffer->scope, buffer->scalar));
    put_flag("spans_cluster", buffer->spans_cluster);
    put_flag("by_wave", buffer->by_wave);
    if (buffer->layout) put(" ", *buffer->layout);
    put_option("address", buffer->address, -1);
    if (buffer->outside.defined()) put(" outside ", buffer->outside);
    if (buffer->base) put(" views ", buffer->base);
    put("\n");
  }

  void put(const Layout& layout) {
    put("layout(", layout.shape());
    for (size_t axis = 0; axis < syntax::kAxisNames.size(); ++axis) {
      const std::vector<Digit> digits = layout.digits(static_cast<Axis>(axis));
      if (digits.empty()) continue;
      put(" ", syntax::kAxisNames[axis], "(");
      put_separated(digits, [&](const Digit& digit) {
        if (digit.dim == Digit::kReplica) return put(digit.extent, ": replica");
        put(digit.extent, ": dim ", digit.dim, " += ", digit.stride);
      });
      put(")");
    }
    const Swizzle& swizzle = layout.swizzle();
    if (swizzle != Swizzle{}) put(" swizzle(", swizzle.unit, ", ", swizzle.chunks, ", ", swizzle.line, ")");
    put(")");
  }

  void put(const Region& region) {
    put(region.buffer);
    if (!region.buffer || prints_by_name_alone(region)) return;
    put("[");
    size_t dim = 0;
    put_separated(region.origin, [&](const Expr& origin) {
      put(origin);
      if (dim < region.extents.size()) put_option("+:", region.extents[dim++], 1);
    });
    put("]");
  }

  // Statements.

  void indent() { out_.append(2 * depth_, ' '); }

  void put_location(Location where) {
    if (!options_.locations) return;
    put(" @");
    put_quoted(where.file);
    put(":", where.line);
  }

  void put_statements(const Block& block) {
    const size_t scope = variables_.open_scope();
    for (const Stmt& stmt : block) {
      indent();
      std::visit([&](const auto& node) { put_statement(node, stmt.where); }, stmt.node);
      put("\n");
    }
    variables_.close_scope(scope);
  }

  void put_block(const Block& block) {
    put(" {\n");
    ++depth_;
    put_statements(block);
    --depth_;
    indent();
    put("}");
  }

  void put_statement(const Let& let, Location where) {
    put("let ");
    bind(let.variable, syntax::facts_of(let.value));
    put(" = ", let.value);
    put_location(where);
  }

  void put_statement(const Store& store, Location where) {
    put(store.buffer, "[");
    put_separated(store.indices, [&](const Expr& index) { put(index); });
    if (!is_true(store.mask)) put(" if ", store.mask);
    put("] = ", store.value);
    put_flag("may_defer", store.may_defer);
    if (const std::optional<Atomic>& atomic = store.atomic) {
      put(" atomic ", name_of(atomic->combine));
      put_flag(syntax::kMemoryOrderNames[static_cast<size_t>(atomic->order)], atomic->order != MemoryOrder::Relaxed);
      if (atomic->previous) put(" previous ", atomic->previous);
    }
    put_location(where);
  }

  void put_statement(const If& branch, Location where) {
    put("if ", branch.condition);
    put_location(where);
    put_block(branch.then);
    if (branch.otherwise.empty()) return;
    put(" else");
    put_block(branch.otherwise);
  }

  void put_statement(const For& loop, Location where) {
    const size_t scope = variables_.open_scope();
    put("for ");
    bind(loop.variable, syntax::facts_of_counter(loop.begin, loop.end, loop.step));
    put(" = ", loop.begin, " to ", loop.end);
    if (loop.step->type != loop.begin->type || !is_constant(loop.step, 1)) put(" step ", loop.step);
    put_flag(syntax::kLoopKindNames[static_cast<size_t>(loop.kind)], loop.kind != LoopKind::Serial);
    put_option("stages", loop.stages, 0);
    if (loop.condition.defined()) put(" while ", loop.condition);
    if (loop.tickets) put(" tickets ", loop.tickets);
    put_location(where);
    put_block(loop.body);
    variables_.close_scope(scope);
  }

  void put_statement(const Jump& jump, Location where) {
    put(jump.leaves_loop ? "break" : "continue");
    put_location(where);
  }

  void put_statement(const Instruction& instruction, Location where) {
    const auto put_each = [&](const Expr& operand) { put(operand); };
    put(name_of(instruction.opcode), "(");
    put_separated(instruction.inputs, put_each);
    put(instruction.outputs.empty() ? ")" : ") -> ");
    put_separated(instruction.outputs, put_each);
    put_flag("text ", !instruction.text.empty());
    put_separated(instruction.text, [&](const std::string& piece) { put_quoted(piece); });
    put_location(where);
  }

  void put_statement(const Parallel& loop, Location where) {
    const size_t scope = variables_.open_scope();
    put("parallel (");
    size_t dim = 0;
    put_separated(loop.variables, [&](const Expr& variable) {
      bind(variable, syntax::facts_of_point(dim < loop.extents.size() ? loop.extents[dim++] : 1));
    });
    put(") over ", loop.extents);
    if (loop.layout) put(" ", *loop.layout);
    put_location(where);
    put_block(loop.body);
    variables_.close_scope(scope);
  }

  void put_statement(const Copy& copy, Location where) {
    put("copy ", copy.source, " -> ", copy.destination);
    put_flag(syntax::kCopyModeNames[static_cast<size_t>(copy.mode)], copy.mode != CopyMode::Blocking);
    if (copy.mbarrier.defined()) put(" mbarrier ", copy.mbarrier);
    put_flag("multicast", copy.multicast);
    put_flag("announced", copy.announced);
    put_location(where);
  }

  void put_statement(const Gemm& gemm, Location where) {
    put("gemm ", gemm.a, ", ", gemm.b, " -> ", gemm.c);
    put_flag("transpose_a", gemm.transpose_a);
    put_flag("transpose_b", gemm.transpose_b);
    if (!is_true(gemm.accumulate)) put(" accumulate ", gemm.accumulate);
    put_flag("async", gemm.async);
    put_flag("tf32", gemm.tf32);
    put_option("instruction", gemm.instruction, -1);
    put_location(where);
  }

  void put_statement(const GemmWait& wait, Location where) {
    put("gemm_wait");
    if (wait.accumulator) put(" on ", wait.accumulator);
    put_option("pending", wait.pending, 0);
    put_location(where);
  }

  void put_statement(const Reduce& reduce, Location where) {
    put("reduce ", name_of(reduce.combine), " ", reduce.source, " dim ", reduce.dim, " -> ", reduce.destination);
    put_flag("accumulate", reduce.accumulate);
    if (reduce.scratch) put(" scratch ", reduce.scratch);
    put_location(where);
  }

  void put_statement(const Roles& roles, Location where) {
    put("roles");
    put_location(where);
    put(" {\n");
    ++depth_;
    for (const Role& role : roles.roles) {
      indent();
      put("role threads ", role.threads);
      put_option("registers", role.registers, 0);
      put_block(role.body);
      put("\n");
    }
    --depth_;
    indent();
    put("}");
  }

  // Kernels and programs.

  void put_parameters(const Kernel& kernel) {
    for (const TensorMap& map : kernel.tensor_maps) {
      put("  tensor_map ", map.buffer, " dims ", map.dims, " box ", map.box);
      put_option("swizzle", map.swizzle_bytes, 0);
      put("\n");
    }
    if (!kernel.pointers.empty()) put("  pass pointers ", kernel.pointers, "\n");
    if (!kernel.scalars.empty()) put("  pass scalars ", kernel.scalars, "\n");
  }

  void put(const Kernel& kernel) {
    const size_t scope = buffers_.open_scope();
    undeclared_.clear();
    put(out_.empty() ? "kernel " : "\nkernel ");
    put_quoted(kernel.name);
    Exprs grid(kernel.grid.begin(), kernel.grid.end());
    while (grid.size() > 1 && is_i32(grid.back(), 1)) grid.pop_back();
    put(" grid ", grid, " threads ", kernel.threads);
    put_option("cluster", kernel.cluster, 1);
    put_option("blocks_per_unit", kernel.blocks_per_unit, 1);
    put_option("shared_bytes", kernel.shared_bytes, 0);
    put_flag("overlaps_predecessor", kernel.overlaps_predecessor);
    put_flag("cooperative", kernel.cooperative);
    put(" {\n");

    // Printing the body finds the buffers that are declared above it.
    std::string before = std::exchange(out_, {});
    put_parameters(kernel);
    put_statements(kernel.body);
    const std::string body = std::exchange(out_, std::move(before));
    for (const Buffer& buffer : std::exchange(undeclared_, {})) {
      indent();
      declare(syntax::kScopeNames[static_cast<size_t>(buffer->scope)], buffer);
    }
    put(body, "}\n");
    buffers_.close_scope(scope);
  }

  void put(const Program& program) {
    const auto declare_variable = [&](std::string_view keyword, const Expr& variable) {
      put(keyword, " ");
      bind(variable, std::nullopt);
      put("\n");
    };
    for (const Expr& scalar : program.scalars) declare_variable("scalar", scalar);
    if (program.nonce.defined()) declare_variable("nonce", program.nonce);
    for (const Buffer& tensor : program.tensors) declare("tensor", tensor);
    for (const Buffer& workspace : program.workspaces) declare("workspace", workspace);
    for (const Kernel& kernel : program.kernels) put(kernel);
  }

  struct Sharing {
    int uses = 0;
    int label = 0;
  };

  PrintOptions options_;
  std::string out_;
  size_t depth_ = 1;
  Names variables_;
  Names buffers_;
  std::vector<Buffer> undeclared_;
  std::unordered_map<const ExprNode*, Sharing> shared_;  // the large nodes of the expression being printed
  int labels_ = 0;
};

}  // namespace

std::string print(const Program& program, PrintOptions options) { return Printer(options).text_of(program); }
std::string print(const Expr& expr) { return Printer({}).text_of(expr); }
std::string print(const Layout& layout) { return Printer({}).text_of(layout); }

}  // namespace tile
