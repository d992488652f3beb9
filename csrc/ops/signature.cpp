#include "ops/signature.h"

#include <algorithm>
#include <bit>

#include "ir/text.h"

namespace tile {
namespace {

// In order of trust. A stride that is never taken may be anything.
enum class Evidence : uint8_t { Size, Stride, UnusedStride };

bool is_linear(const Expr& expr, const Expr& unknown) {
  if (expr->op == Op::Variable || !uses(expr, unknown)) return true;
  const bool scales = expr->op == Op::Mul && !(uses(expr->args[0], unknown) && uses(expr->args[1], unknown));
  if (!scales && expr->op != Op::Add && expr->op != Op::Sub && expr->op != Op::Cast) return false;
  return std::ranges::all_of(expr->args, [&](const Expr& arg) { return is_linear(arg, unknown); });
}

// Where torch.compile has left an operand symbolic.
std::optional<c10::SymInt> combine_symbolic(Op op, const c10::SymInt& a, const c10::SymInt& b) {
  switch (op) {
    case Op::Div: return a / b;
    case Op::Mod: return a % b;
    case Op::Min: return a.min(b);
    case Op::Max: return a.max(b);
    default: return std::nullopt;
  }
}

int64_t concrete(const c10::SymInt& value) { return value.guard_int(__FILE__, __LINE__); }

std::string tuple_text(c10::SymIntArrayRef values) { return c10::str(values); }

std::string tuple_text(const Exprs& exprs) {
  std::string text;
  for (const Expr& expr : exprs) {
    const std::optional<int64_t> known = as_integer(expr);
    text += (text.empty() ? "" : ", ") + (known ? std::to_string(*known) : print(expr));
  }
  return "[" + text + "]";
}

std::string dtype_text(c10::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

c10::SymInt bytes_spanned(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides, size_t element_bytes) {
  c10::SymInt elements = 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 0) return 0;
    elements += (sizes[dim] - 1) * strides[dim];
  }
  return elements * static_cast<int64_t>(element_bytes);
}

}  // namespace

int64_t bits_of(const c10::Scalar& value, Scalar type) {
  if (is_float8(type)) return float8_bits(type, value.toDouble());
  switch (type) {
    case Scalar::F16: return c10::Half(static_cast<float>(round_to(type, value.toDouble()))).x;
    case Scalar::BF16: return c10::BFloat16(static_cast<float>(round_to(type, value.toDouble()))).x;
    case Scalar::F32: return std::bit_cast<uint32_t>(static_cast<float>(round_to(type, value.toDouble())));
    case Scalar::F64: return std::bit_cast<int64_t>(value.toDouble());
    case Scalar::U64: return static_cast<int64_t>(value.toUInt64());
    default: return value.toLong();
  }
}

struct Signature::Equation {
  Evidence evidence;
  const Expr* declared;
  c10::SymInt actual;
};

Signature::Signature(std::string name, std::vector<Parameter> parameters, Program declared)
    : name_(std::move(name)), parameters_(std::move(parameters)), declared_(std::move(declared)) {
  size_t tensors = 0;
  size_t numbers = 0;
  for (const Parameter& parameter : parameters_) {
    slots_.push_back(parameter.kind == Parameter::Kind::Number ? numbers++ : tensors++);
  }
  ensure(tensors == declared_.tensors.size() && numbers <= declared_.scalars.size(), "each parameter is declared");
}

Signature::Values Signature::solve(std::span<const Argument> arguments,
                                   const std::map<std::string, int64_t>& sizes) const {
  Values values(declared_.scalars.size());
  std::vector<Equation> equations;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Scalar& number = arguments[i].number;
    if (arguments[i].tensor != nullptr && parameters_[i].kind == Parameter::Kind::Tensor) {
      add_equations(i, *arguments[i].tensor, equations);
    } else if (parameters_[i].kind == Parameter::Kind::Number) {
      const Scalar type = declared_.scalars[slots_[i]]->type.scalar;
      values[slots_[i]] = number.isSymInt() ? number.toSymInt() : c10::SymInt(bits_of(number, type));
      if (!is_float(type) && !number.isSymInt() && wrap_to(type, bits_of(number, type)) != bits_of(number, type)) {
        fail("{}: {} is {}, which does not fit its type, {}", name_, parameters_[i].name, number.toLong(),
             name_of(type));
      }
    }
  }
  for (size_t i = 0; i < values.size(); ++i) {
    if (const auto given = sizes.find(declared_.scalars[i]->name); given != sizes.end()) values[i] = given->second;
  }
  std::ranges::stable_sort(equations, {}, &Equation::evidence);
  // One value may leave a single unknown in an equation that came before.
  for (size_t i = 0; i < equations.size();) i = solve_one(equations[i], values) ? 0 : i + 1;
  return values;
}

void Signature::check_rank(size_t parameter, const at::TensorBase& tensor) const {
  const BufferNode& buffer = *declared_.tensors[slots_[parameter]];
  if (tensor.dim() == buffer.rank()) return;
  fail("{}: {} has {} dimensions, {}, but the kernel takes {}, {}", name_, parameters_[parameter].name, tensor.dim(),
       tuple_text(tensor.sym_sizes()), buffer.rank(), tuple_text(buffer.shape));
}

void Signature::add_equations(size_t parameter, const at::TensorBase& tensor, std::vector<Equation>& equations) const {
  const BufferNode& buffer = *declared_.tensors[slots_[parameter]];
  const auto is_dynamic = [](const Expr& expr) { return !as_integer(expr); };
  if (std::ranges::none_of(buffer.shape, is_dynamic) && std::ranges::none_of(buffer.strides, is_dynamic)) return;
  check_rank(parameter, tensor);
  const int64_t packing = parameters_[parameter].packing;
  for (int dim = 0; dim < buffer.rank(); ++dim) {
    const bool last = dim + 1 == buffer.rank();
    const c10::SymInt& size = tensor.sym_sizes()[dim];
    if (is_dynamic(buffer.shape[dim])) {
      equations.push_back({Evidence::Size, &buffer.shape[dim], size * (last ? packing : 1)});
    }
    if (is_dynamic(buffer.strides[dim])) {
      const bool unused = size.maybe_as_int() == 1 || tensor.sym_numel().maybe_as_int() == 0;
      equations.push_back({unused ? Evidence::UnusedStride : Evidence::Stride, &buffer.strides[dim],
                           tensor.sym_strides()[dim] * (last ? 1 : packing)});
    }
  }
}

bool Signature::solve_one(const Equation& equation, Values& values) const {
  const Expr& declared = *equation.declared;
  std::optional<size_t> unknown;
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] || !uses(declared, declared_.scalars[i])) continue;
    if (unknown) return false;
    unknown = i;
  }
  if (!unknown || !is_linear(declared, declared_.scalars[*unknown])) return false;
  const auto at = [&](int64_t trial) {
    values[*unknown] = trial;
    return value_of(declared, values);
  };
  const c10::SymInt offset = at(0);
  const c10::SymInt slope = at(1) - offset;
  // A remainder shows when the shapes are checked.
  values[*unknown] = slope == 0 ? std::nullopt : std::optional((equation.actual - offset) / slope);
  return values[*unknown].has_value();
}

void Signature::check(size_t parameter, const at::TensorBase& tensor, const Values& values) const {
  const Parameter& declared = parameters_[parameter];
  if (declared.kind == Parameter::Kind::Pointer) {
    const TensorLayout made = layout_of(parameter, values);
    const c10::SymInt needed = bytes_spanned(made.sizes, made.strides, c10::elementSize(declared.dtypes.front()));
    const c10::SymInt given = bytes_spanned(tensor.sym_sizes(), tensor.sym_strides(), tensor.itemsize());
    if (given >= needed) return;
    fail("{}: {} spans {} bytes, but the kernel makes it a tensor of shape {}, which spans {}", name_, declared.name,
         concrete(given), tuple_text(made.sizes), concrete(needed));
  }
  check_rank(parameter, tensor);
  if (!std::ranges::contains(declared.dtypes, tensor.scalar_type())) {
    std::string accepted;
    for (const c10::ScalarType dtype : declared.dtypes)
      accepted += (accepted.empty() ? "" : " or ") + dtype_text(dtype);
    fail("{}: {} has dtype {}, but the kernel takes {}", name_, declared.name, dtype_text(tensor.scalar_type()),
         accepted);
  }
  const TensorLayout expected = layout_of(parameter, values);
  if (tensor.sym_sizes() != c10::SymIntArrayRef(expected.sizes)) {
    const std::string shape = tuple_text(declared_.tensors[slots_[parameter]]->shape);
    const std::string sizes = tuple_text(expected.sizes);
    fail("{}: {} has shape {}, but the kernel takes {}{}", name_, declared.name, tuple_text(tensor.sym_sizes()), sizes,
         shape == sizes ? "" : format(", from its declared {}", shape));
  }
  for (int64_t dim = 0; dim < tensor.dim() && tensor.sym_numel() != 0; ++dim) {
    if (tensor.sym_strides()[dim] == expected.strides[dim] || expected.sizes[dim] == 1) continue;
    fail("{}: {} has strides {}, but the kernel takes {}. Pass a copy with those, or declare a T.StridedTensor.", name_,
         declared.name, tuple_text(tensor.sym_strides()), tuple_text(expected.strides));
  }
}

TensorLayout Signature::layout_of(size_t parameter, const Values& values) const {
  const BufferNode& buffer = *declared_.tensors[slots_[parameter]];
  const Parameter& declared = parameters_[parameter];
  const auto stored = [&](const Expr& expr, bool packed) {
    const c10::SymInt value = value_of(expr, values);
    if (value < 0 || (packed && declared.packing != 1 && value % declared.packing != 0)) {
      fail("{}: {} cannot be stored with a size or stride of {}", name_, declared.name, concrete(value));
    }
    return packed && declared.packing != 1 ? value / declared.packing : value;
  };
  TensorLayout layout;
  for (int dim = 0; dim < buffer.rank(); ++dim) {
    const bool last = dim + 1 == buffer.rank();
    layout.sizes.push_back(stored(buffer.shape[dim], last));
    layout.strides.push_back(stored(buffer.strides[dim], !last));
  }
  return layout;
}

std::vector<int64_t> Signature::scalars(const Values& values) const {
  std::vector<int64_t> scalars;
  for (const Expr& scalar : declared_.scalars) scalars.push_back(concrete(value_of(scalar, values)));
  return scalars;
}

c10::SymInt Signature::value_of(const Expr& expr, const Values& values) const {
  const auto operand = [&](size_t i) { return value_of(expr->args[i], values); };
  switch (expr->op) {
    case Op::Constant: return expr->integer;
    case Op::Variable:
      if (const std::optional<c10::SymInt>& value = values[index_of(expr)]) return *value;
      fail("{}: the size {} does not follow from the arguments. Make it a parameter, or a size of an input.", name_,
           expr->name);
    case Op::Add: return operand(0) + operand(1);
    case Op::Sub: return operand(0) - operand(1);
    case Op::Mul: return operand(0) * operand(1);
    default: break;
  }
  if (expr->op == Op::Cast && expr->type == Scalar::I64) return operand(0);
  if (expr->args.size() == 2 && (operand(0).is_symbolic() || operand(1).is_symbolic())) {
    if (std::optional<c10::SymInt> result = combine_symbolic(expr->op, operand(0), operand(1))) return *result;
  }
  return evaluate(expr, [&](const Expr& variable) { return concrete(value_of(variable, values)); });
}

size_t Signature::index_of(const Expr& variable) const {
  const auto found = std::ranges::find(declared_.scalars, variable.get(), &Expr::get);
  ensure(found != declared_.scalars.end(), "a tensor's shape depends only on the program's scalars");
  return found - declared_.scalars.begin();
}

}  // namespace tile
