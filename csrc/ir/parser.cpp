#include <algorithm>

#include "ir/bounds.h"
#include "ir/expr_parser.h"
#include "ir/text.h"

namespace tile {
namespace {

using syntax::Facts;
using syntax::Token;
using syntax::TokenKind;

// A text's extents multiply to no more than this, so that sizes in bytes never overflow.
constexpr int64_t kMaxElements = int64_t{1} << 40;
constexpr int kMaxRank = 64;

// A name being declared, and what was said of it.
struct Declaration {
  Token name;
  std::optional<Facts> facts;
};

std::string hint_of(const Token& name) { return std::string(name.text.substr(0, name.text.find('.'))); }

class Parser {
 public:
  Parser(std::string_view text, std::string_view file)
      : in_(text, file), exprs_(in_), file_(Location::in_file(file, 0).file) {}

  Program program() {
    Program result;
    for (in_.skip_line_ends(); in_.peek().kind != TokenKind::End; in_.skip_line_ends()) {
      if (in_.accept("scalar")) {
        result.scalars.push_back(parameter());
      } else if (!result.nonce.defined() && in_.accept("nonce")) {
        result.nonce = parameter();
      } else if (in_.accept("tensor")) {
        result.tensors.push_back(declare_buffer(Scope::Global));
      } else if (in_.accept("workspace")) {
        result.workspaces.push_back(declare_buffer(Scope::Global));
      } else if (in_.accept("kernel")) {
        result.kernels.push_back(kernel());
      } else {
        in_.expected("a scalar, a tensor, a workspace or a kernel");
      }
      end_line();
    }
    return result;
  }

 private:
  // Pieces of syntax.

  void end_line() {
    if (in_.peek().kind != TokenKind::End && !in_.at("}")) in_.expect(TokenKind::LineEnd, "the end of the line");
  }

  // "{", any number of lines, "}".
  void lines(FunctionRef<void()> line) {
    if (++depth_ > syntax::kMaxBlockDepth) {
      in_.error(in_.peek(), format("blocks are nested more than {} deep", syntax::kMaxBlockDepth));
    }
    const size_t scope = exprs_.variables.open_scope();
    in_.expect("{");
    for (in_.skip_line_ends(); !in_.accept("}"); in_.skip_line_ends()) {
      line();
      end_line();
    }
    exprs_.variables.close_scope(scope);
    --depth_;
  }

  // Options come in any order; `option` reads one and says whether there was any.
  static void options(FunctionRef<bool()> option) {
    while (option()) {
    }
  }

  bool flag(std::string_view name, bool& value) { return in_.accept(name) && (value = true); }

  template <class Value, class Read>
  bool option(std::string_view name, Value& value, const Read& read) {
    if (!in_.accept(name)) return false;
    value = read();
    return true;
  }

  bool option(std::string_view name, int& value) {
    return option(name, value, [&] { return in_.small_integer(-1); });
  }
  bool option(std::string_view name, int64_t& value) {
    return option(name, value, [&] { return in_.integer(-1, kMaxElements); });
  }
  bool option(std::string_view name, Expr& value) {
    return option(name, value, [&] { return exprs_.expr(); });
  }
  bool option(std::string_view name, Buffer& value) {
    return option(name, value, [&] { return exprs_.buffer(); });
  }
  bool option(std::string_view name, std::optional<Layout>& value) {
    return option(name, value, [&] { return layout(); });
  }

  template <class Enum, size_t kCount>
  bool choice(const std::array<std::string_view, kCount>& names, Enum& value) {
    const auto* found = std::ranges::find(names, in_.peek().text);
    if (found == names.end()) return false;
    in_.next();
    value = static_cast<Enum>(found - names.begin());
    return true;
  }

  Exprs expr_list(std::string_view open = "[", std::string_view close = "]") {
    Exprs result;
    in_.list(open, close, [&] { result.push_back(exprs_.expr()); });
    return result;
  }

  // One more factor of `product`.
  int64_t extent(int64_t& product) {
    const int64_t value = in_.integer(1, kMaxElements / product);
    product *= value;
    return value;
  }

  Shape shape() {
    Shape result;
    int64_t elements = 1;
    in_.list("[", "]", [&] { result.push_back(extent(elements)); });
    return result;
  }

  Layout layout() {
    const Token& start = in_.peek();
    in_.expect("(");
    const Shape extents = shape();
    std::vector<Digit> digits;
    int64_t places = 1;
    for (Axis axis{}; choice(syntax::kAxisNames, axis);) {
      in_.list("(", ")", [&] {
        Digit& digit = digits.emplace_back(Digit{axis, extent(places)});
        in_.expect(":");
        if (in_.accept("replica")) return;
        in_.expect("dim");
        digit.dim = static_cast<int>(in_.integer(0, std::ssize(extents) - 1));
        in_.expect("+=");
        digit.stride = in_.integer(1, kMaxElements / digit.extent);
      });
    }
    Swizzle swizzle;
    if (in_.accept("swizzle")) {
      in_.expect("(");
      swizzle.unit = in_.small_integer(1);
      in_.expect(",");
      swizzle.chunks = in_.small_integer(1);
      in_.expect(",");
      swizzle.line = in_.small_integer(1);
      in_.expect(")");
    }
    in_.expect(")");
    try {
      return {extents, digits, swizzle};
    } catch (const Error& error) {
      in_.error(start, error.what());
    }
  }

  Region region() {
    const Token& name = in_.peek();
    Region result;
    result.buffer = exprs_.buffer();
    if (!in_.at("[")) {
      for (const Expr& size : result.buffer->shape) {
        const std::optional<int64_t> constant = as_integer(size);
        if (!constant) in_.error(name, format("the shape of '{}' is not constant, so give a region of it", name.text));
        result.origin.emplace_back(0);
        result.extents.push_back(*constant);
      }
      return result;
    }
    int64_t elements = 1;
    in_.list("[", "]", [&] {
      result.origin.push_back(exprs_.expr());
      result.extents.push_back(in_.accept("+:") ? extent(elements) : 1);
    });
    return result;
  }

  // Declarations.

  Token new_name() {
    if (std::ranges::contains(syntax::kReservedWords, in_.peek().text)) in_.expected("a name");
    return in_.expect(TokenKind::Word, "a name");
  }

  Declaration declaration() {
    const Token name = new_name();
    if (!in_.accept(":")) return {name, std::nullopt};
    Facts facts = syntax::facts_of_type(exprs_.type());
    if (in_.accept("in")) exprs_.range(facts.bounds);
    if (in_.accept("by")) facts.bounds.multiple_of = in_.integer(1);
    if (in_.at("data") || in_.at("index")) facts.is_data = in_.next().text == "data";
    return {name, facts};
  }

  Expr bind(const Declaration& declared, const Facts& implied) {
    const Facts facts = declared.facts.value_or(implied);
    Expr result = make_node({.op = Op::Variable,
                             .type = facts.type,
                             .name = hint_of(declared.name),
                             .bounds = facts.bounds,
                             .is_data = facts.is_data});
    exprs_.variables.declare(in_, declared.name, result);
    return result;
  }

  Expr parameter() {
    const Declaration declared = declaration();
    if (!declared.facts) in_.expected("':' and a type");
    return bind(declared, {});
  }

  Buffer declare_buffer(Scope scope) {
    const Token name = new_name();
    in_.expect(":");
    BufferNode node{.name = hint_of(name), .scalar = exprs_.scalar(), .scope = scope};
    node.alignment = syntax::default_alignment(scope, node.scalar);
    node.shape = expr_list();
    check_shape(name, node);
    const bool has_strides = option("strides", node.strides, [&] { return expr_list(); });
    if (scope == Scope::Global && !has_strides)
      node.strides = dense_global_buffer("", node.scalar, node.shape)->strides;
    options([&] {
      return option("align", node.alignment) || flag("spans_cluster", node.spans_cluster) ||
             flag("by_wave", node.by_wave) || option("layout", node.layout) || option("address", node.address) ||
             option("outside", node.outside) || option("views", node.base);
    });
    Buffer result = make_buffer(std::move(node));
    exprs_.buffers.declare(in_, name, result);
    return result;
  }

  void check_shape(const Token& name, const BufferNode& node) const {
    if (node.rank() > kMaxRank) in_.error(name, format("'{}' has more than {} dimensions", name.text, kMaxRank));
    int64_t room = kMaxElements;
    for (const Expr& size : node.shape) {
      if (!is_index_type(size->type)) {
        in_.error(name, format("the sizes of '{}' must be i32 or i64, not {}", name.text, to_string(size->type)));
      }
      if (node.scope != Scope::Global) room /= std::max<int64_t>(as_integer(size).value_or(1), 1);
    }
    if (room == 0) in_.error(name, format("'{}' has more than {} elements", name.text, kMaxElements));
  }

  // Statements.

  void location(Location& where) {
    if (!in_.accept("@")) return;
    const std::string file = in_.string();
    in_.expect(":");
    where = Location::in_file(file, in_.small_integer());
  }

  Block block() {
    Block result;
    lines([&] { result.push_back(statement()); });
    return result;
  }

  Stmt statement() {
    Stmt stmt{.where = {file_, in_.peek().line}};
    if (in_.at("[", 1)) {
      stmt.node = store();
    } else if (in_.accept("parallel")) {
      stmt.node = parallel(stmt.where);
    } else if (in_.accept("if")) {
      stmt.node = branch(stmt.where);
    } else if (in_.accept("for")) {
      stmt.node = loop(stmt.where);
    } else if (in_.accept("roles")) {
      stmt.node = roles(stmt.where);
    } else if (in_.at("break") || in_.at("continue")) {
      stmt.node = Jump{in_.next().text == "break"};
    } else if (in_.accept("let")) {
      stmt.node = let();
    } else if (in_.accept("copy")) {
      stmt.node = copy();
    } else if (in_.accept("gemm")) {
      stmt.node = gemm();
    } else if (in_.accept("gemm_wait")) {
      stmt.node = gemm_wait();
    } else if (in_.accept("reduce")) {
      stmt.node = reduce();
    } else {
      stmt.node = instruction();
    }
    location(stmt.where);
    return stmt;
  }

  Let let() {
    const Declaration declared = declaration();
    in_.expect("=");
    const Expr value = exprs_.expr();
    return {bind(declared, syntax::facts_of(value)), value};
  }

  Store store() {
    Store result{.buffer = exprs_.buffer()};
    in_.expect("[");
    if (!in_.at("]") && !in_.at("if")) result.indices = separated_exprs();
    option("if", result.mask);
    in_.expect("]");
    in_.expect("=");
    result.value = exprs_.expr();
    flag("may_defer", result.may_defer);
    if (in_.accept("atomic")) {
      Atomic& atomic = result.atomic.emplace(Atomic{operation()});
      options([&] { return choice(syntax::kMemoryOrderNames, atomic.order) || option("previous", atomic.previous); });
    }
    return result;
  }

  Exprs separated_exprs() {
    Exprs result = {exprs_.expr()};
    while (in_.accept(",")) result.push_back(exprs_.expr());
    return result;
  }

  If branch(Location& where) {
    If result{.condition = exprs_.expr()};
    location(where);
    result.then = block();
    if (in_.accept("else")) result.otherwise = block();
    return result;
  }

  For loop(Location& where) {
    const Declaration counter = declaration();
    in_.expect("=");
    For result{.begin = exprs_.expr()};
    in_.expect("to");
    result.end = exprs_.expr();
    options([&] {
      return option("step", result.step) || choice(syntax::kLoopKindNames, result.kind) ||
             option("stages", result.stages) || option("while", result.condition) || option("tickets", result.tickets);
    });
    if (!result.step.defined()) result.step = make_node({.type = result.begin->type.scalar, .integer = 1});
    location(where);
    const size_t scope = exprs_.variables.open_scope();
    result.variable = bind(counter, syntax::facts_of_counter(result.begin, result.end, result.step));
    result.body = block();
    exprs_.variables.close_scope(scope);
    return result;
  }

  Instruction instruction() {
    const std::optional<Opcode> opcode = opcode_named(in_.peek().text);
    if (!opcode) in_.expected("a statement");
    in_.next();
    Instruction result{.opcode = *opcode, .inputs = expr_list("(", ")")};
    if (in_.accept("->")) result.outputs = separated_exprs();
    if (in_.accept("text")) {
      result.text = {in_.string()};
      while (in_.accept(",")) result.text.push_back(in_.string());
    }
    return result;
  }

  Parallel parallel(Location& where) {
    std::vector<Declaration> points;
    in_.list("(", ")", [&] { points.push_back(declaration()); });
    in_.expect("over");
    const Token& extents = in_.peek();
    Parallel result{.extents = shape()};
    if (points.size() != result.extents.size()) {
      in_.error(extents, format("there are {} variables but {} extents", points.size(), result.extents.size()));
    }
    option("layout", result.layout);
    location(where);
    const size_t scope = exprs_.variables.open_scope();
    for (size_t dim = 0; dim < points.size(); ++dim) {
      result.variables.push_back(bind(points[dim], syntax::facts_of_point(result.extents[dim])));
    }
    result.body = block();
    exprs_.variables.close_scope(scope);
    return result;
  }

  Copy copy() {
    Copy result{.source = region()};
    in_.expect("->");
    result.destination = region();
    options([&] {
      return choice(syntax::kCopyModeNames, result.mode) || option("mbarrier", result.mbarrier) ||
             flag("multicast", result.multicast) || flag("announced", result.announced);
    });
    return result;
  }

  Gemm gemm() {
    Gemm result{.a = region()};
    in_.expect(",");
    result.b = region();
    in_.expect("->");
    result.c = exprs_.buffer();
    options([&] {
      return flag("transpose_a", result.transpose_a) || flag("transpose_b", result.transpose_b) ||
             option("accumulate", result.accumulate) || flag("async", result.async) || flag("tf32", result.tf32) ||
             option("instruction", result.instruction);
    });
    return result;
  }

  GemmWait gemm_wait() {
    GemmWait result;
    options([&] { return option("on", result.accumulator) || option("pending", result.pending); });
    return result;
  }

  Op operation() {
    const std::optional<Op> op = op_named(in_.peek().text);
    if (!op) in_.expected("an operation");
    in_.next();
    return *op;
  }

  Reduce reduce() {
    const Op combine = operation();
    Reduce result{.source = exprs_.buffer(), .combine = combine};
    in_.expect("dim");
    result.dim = in_.small_integer();
    in_.expect("->");
    result.destination = exprs_.buffer();
    options([&] { return flag("accumulate", result.accumulate) || option("scratch", result.scratch); });
    return result;
  }

  Roles roles(Location& where) {
    Roles result;
    location(where);
    lines([&] {
      in_.expect("role");
      Role role;
      options([&] { return option("threads", role.threads) || option("registers", role.registers); });
      role.body = block();
      result.roles.push_back(std::move(role));
    });
    return result;
  }

  // Kernels.

  bool grid(Kernel& kernel) {
    const Token& keyword = in_.peek();
    if (!in_.accept("grid")) return false;
    const Exprs sizes = expr_list();
    if (sizes.size() > kernel.grid.size()) in_.error(keyword, "a grid has at most 3 dimensions");
    std::ranges::copy(sizes, kernel.grid.begin());
    return true;
  }

  TensorMap tensor_map() {
    TensorMap result{.buffer = exprs_.buffer()};
    in_.expect("dims");
    in_.list("[", "]", [&] { result.dims.push_back(in_.small_integer()); });
    in_.expect("box");
    result.box = shape();
    option("swizzle", result.swizzle_bytes);
    return result;
  }

  // A line of a kernel that is not a statement.
  bool kernel_declaration(Kernel& kernel) {
    if (in_.peek(1).kind != TokenKind::Word) return false;
    if (Scope scope{}; choice(syntax::kScopeNames, scope)) {
      declare_buffer(scope);
    } else if (in_.accept("tensor_map")) {
      kernel.tensor_maps.push_back(tensor_map());
    } else if (!in_.accept("pass")) {
      return false;
    } else if (in_.accept("pointers")) {
      in_.list("[", "]", [&] { kernel.pointers.push_back(exprs_.buffer()); });
    } else {
      in_.expect("scalars");
      kernel.scalars = expr_list();
    }
    return true;
  }

  Kernel kernel() {
    Kernel result{.name = in_.string()};
    options([&] {
      return grid(result) || option("threads", result.threads) || option("cluster", result.cluster) ||
             option("blocks_per_unit", result.blocks_per_unit) || option("shared_bytes", result.shared_bytes) ||
             flag("overlaps_predecessor", result.overlaps_predecessor) || flag("cooperative", result.cooperative);
    });
    exprs_.threads = std::max(result.threads, 1);
    const size_t scope = exprs_.buffers.open_scope();
    lines([&] {
      if (!kernel_declaration(result)) result.body.push_back(statement());
    });
    exprs_.buffers.close_scope(scope);
    return result;
  }

  syntax::Lexer in_;
  syntax::ExprParser exprs_;
  const char* file_;
  int depth_ = 0;
};

}  // namespace

Program parse_program(std::string_view text, std::string_view file) { return Parser(text, file).program(); }

}  // namespace tile
