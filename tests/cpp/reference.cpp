#include "reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <unordered_map>
#include <utility>

#include "codegen/codegen.h"
#include "ir/verifier.h"
#include "passes/pipeline.h"
#include "runtime/device.h"
#include "sim/simulator.h"

namespace tile::testing {
namespace {

struct Undefined {};

int64_t size_in(const Call& call, const Expr& size) {
  return evaluate(size, [&](const Expr& variable) { return scalar_value(call.program, call.scalars, variable); });
}

Shape sizes_in(const Call& call, const Exprs& sizes) {
  Shape result;
  for (const Expr& size : sizes) result.push_back(size_in(call, size));
  return result;
}

Memory initial_memory(const Call& call) {
  Memory memory;
  for (const Buffer& tensor : call.program.tensors) {
    int64_t span = 1;
    for (int dim = 0; dim < tensor->rank(); ++dim) {
      span += (size_in(call, tensor->shape[dim]) - 1) * size_in(call, tensor->strides[dim]);
    }
    std::minstd_rand random(memory.size() + 1);
    for (double& value : memory.emplace_back(span)) value = static_cast<int>(random() % 7) - 3;
  }
  return memory;
}

void for_each_point(const Shape& extents, FunctionRef<void(const Shape&)> visitor) {
  Shape point(extents.size(), 0);
  for (int64_t left = element_count(extents); left > 0; --left) {
    visitor(point);
    for (size_t dim = extents.size(); dim-- > 0;) {
      if (++point[dim] < extents[dim]) break;
      point[dim] = 0;
    }
  }
}

double converted(Scalar scalar, double value) {
  constexpr double kLargestExact = 1 << 24;
  if (!(std::abs(value) <= kLargestExact)) throw Undefined();
  if (scalar == Scalar::Bool) return value != 0 ? 1 : 0;
  const double result = is_float(scalar) ? round_to(scalar, value) : wrap_to(scalar, static_cast<int64_t>(value));
  if (std::isinf(result)) throw Undefined();
  return result;
}

// Integers that sum to this much in magnitude add up exactly, in any order.
void check_exact(Scalar scalar, double magnitude) {
  const double limit = scalar == Scalar::BF16 ? 256 : 2048;
  if (converted(Scalar::F32, magnitude) > limit && is_float(scalar) && byte_size(scalar) == 2) throw Undefined();
}

double combined(Op op, Scalar scalar, double a, double b) {
  if (!is_float(scalar)) return static_cast<double>(evaluate(op, scalar, std::llround(a), std::llround(b)));
  switch (op) {
    case Op::Add: return converted(scalar, a + b);
    case Op::Sub: return converted(scalar, a - b);
    case Op::Mul: return converted(scalar, a * b);
    case Op::Min: return std::min(a, b);
    case Op::Max: return std::max(a, b);
    default: return static_cast<double>(evaluate(op, Scalar::I64, std::llround(a), std::llround(b)));
  }
}

class Interpreter {
 public:
  explicit Interpreter(const Call& call) : call_(call) {
    const Program& program = call.program;
    Memory memory = initial_memory(call);
    for (size_t i = 0; i < memory.size(); ++i) {
      const Buffer& tensor = program.tensors[i];
      arrays_[tensor.get()] = {sizes_in(call, tensor->shape), sizes_in(call, tensor->strides), std::move(memory[i])};
    }
    for (size_t i = 0; i < call.scalars.size(); ++i) variables_[program.scalars[i].get()] = call.scalars[i];
  }

  Memory run() {
    for (const Kernel& kernel : call_.program.kernels) {
      for_each_point(sizes_in(call_, {kernel.grid.begin(), kernel.grid.end()}), [&](const Shape& block) {
        block_ = block;
        std::erase_if(arrays_, [](const auto& entry) { return entry.first->scope != Scope::Global; });
        run(kernel.body);
      });
    }
    Memory memory;
    for (const Buffer& tensor : call_.program.tensors) memory.push_back(arrays_.at(tensor.get()).values);
    return memory;
  }

 private:
  struct Array {
    Shape shape;
    Shape strides;
    std::vector<double> values;
  };

  // Null outside a global buffer.
  double* place(const Buffer& buffer, const Shape& indices) {
    if (buffer->base) {
      ensure(buffer->scalar == buffer->base->scalar, "the reference takes only views that reshape");
      const int64_t offset = Layout::row_major(buffer->constant_shape()).index(Axis::Offset, indices);
      return place(buffer->base, Layout::row_major(buffer->base->constant_shape()).coordinates(Axis::Offset, offset));
    }
    Array& array = arrays_[buffer.get()];
    if (array.values.empty()) {
      array.shape = buffer->constant_shape();
      array.strides.assign(array.shape.size(), 1);
      for (size_t dim = array.shape.size(); dim-- > 1;) array.strides[dim - 1] = array.strides[dim] * array.shape[dim];
      array.values.assign(element_count(array.shape), NAN);
    }
    int64_t offset = 0;
    for (size_t dim = 0; dim < indices.size(); ++dim) {
      if (indices[dim] < 0 || indices[dim] >= array.shape[dim]) {
        if (buffer->scope != Scope::Global) throw Undefined();
        return nullptr;
      }
      offset += indices[dim] * array.strides[dim];
    }
    return &array.values[offset];
  }

  double read(const Buffer& buffer, const Shape& indices) {
    const double* element = place(buffer, indices);
    if (element != nullptr && std::isnan(*element)) throw Undefined();
    return element != nullptr ? *element : 0;
  }

  void write(const Buffer& buffer, const Shape& indices, double value) {
    if (double* element = place(buffer, indices)) *element = value;
  }

  static double cast_to(Scalar to, Scalar from, double value) {
    const double result = converted(to, value);
    if (is_float(from) && is_integer(to) && result != value) throw Undefined();
    return result;
  }

  Shape integers(const Exprs& exprs, size_t first = 0) {
    Shape result(exprs.size() - first);
    for (size_t i = first; i < exprs.size(); ++i) result[i - first] = std::llround(value(exprs[i]));
    return result;
  }

  double value(const Expr& expr) {
    const Exprs& args = expr->args;
    switch (expr->op) {
      case Op::Constant: return is_float(expr->type.scalar) ? expr->real : static_cast<double>(expr->integer);
      case Op::Variable: return variables_.at(expr.get());
      case Op::BlockIndex: return static_cast<double>(block_[expr->integer]);
      case Op::Load: return value(args[0]) != 0 ? read(expr->buffer, integers(args, 1)) : 0;
      case Op::Cast: return cast_to(expr->type.scalar, args[0]->type.scalar, value(args[0]));
      case Op::Not: return 1 - value(args[0]);
      case Op::Exp2: return std::exp2(value(args[0]));
      case Op::Select: {
        const std::array<double, 2> choices = {value(args[2]), value(args[1])};
        return choices[value(args[0]) != 0 ? 1 : 0];
      }
      default: return combined(expr->op, args.at(1)->type.scalar, value(args[0]), value(args[1]));
    }
  }

  // A region's elements in row-major order.
  void for_each_element(const Region& region, FunctionRef<void(const Shape&)> visitor) {
    const Shape origin = integers(region.origin);
    Shape indices = origin;
    for_each_point(region.extents, [&](const Shape& point) {
      for (size_t dim = 0; dim < point.size(); ++dim) indices[dim] = origin[dim] + point[dim];
      visitor(indices);
    });
  }

  std::vector<double> elements(const Region& region) {
    std::vector<double> result;
    for_each_element(region, [&](const Shape& indices) { result.push_back(read(region.buffer, indices)); });
    return result;
  }

  void run(const Block& block) {
    for (const Stmt& stmt : block) {
      if (jump_ == nullptr) std::visit([&](const auto& node) { execute(node); }, stmt.node);
    }
  }

  void execute(const Let& let) { variables_[let.variable.get()] = value(let.value); }
  void execute(const If& branch) { run(value(branch.condition) != 0 ? branch.then : branch.otherwise); }
  static void execute(const GemmWait&) {}
  void execute(const Jump& jump) { jump_ = &jump; }
  static void execute(const Instruction&) { internal_error("instructions have no plain meaning"); }

  void execute(const Roles& split) {
    for (const Role& role : split.roles) run(role.body);
  }

  void execute(const Store& store) {
    if (value(store.mask) == 0) return;
    const Buffer& buffer = store.buffer;
    const Shape indices = integers(store.indices);
    const double fresh = value(store.value);
    write(buffer, indices,
          store.atomic ? combined(store.atomic->combine, buffer->scalar, read(buffer, indices), fresh) : fresh);
  }

  void execute(const For& loop) {
    const Shape range = integers({loop.begin, loop.end, loop.step});
    for (int64_t i = range[0]; i < range[1]; i += range[2]) {
      variables_[loop.variable.get()] = static_cast<double>(i);
      run(loop.body);
      if (const Jump* jump = std::exchange(jump_, nullptr); jump != nullptr && jump->leaves_loop) break;
    }
  }

  void execute(const Parallel& loop) {
    for_each_point(loop.extents, [&](const Shape& point) {
      for (size_t dim = 0; dim < point.size(); ++dim) variables_[loop.variables[dim].get()] = point[dim];
      run(loop.body);
      jump_ = nullptr;
    });
  }

  void execute(const Copy& copy) {
    const Buffer& to = copy.destination.buffer;
    const std::vector<double> values = elements(copy.source);
    size_t next = 0;
    for_each_element(copy.destination, [&](const Shape& indices) {
      write(to, indices, cast_to(to->scalar, copy.source.buffer->scalar, values[next++]));
    });
  }

  void execute(const Gemm& gemm) {
    const std::vector<double> a = elements(gemm.a);
    const std::vector<double> b = elements(gemm.b);
    const Shape shape = gemm.c->constant_shape();
    const int64_t depth = std::ssize(a) / shape[0];
    const bool accumulates = value(gemm.accumulate) != 0;
    for_each_point(shape, [&](const Shape& at) {
      const double* row = &a[gemm.transpose_a ? at[0] : at[0] * depth];
      const double* column = &b[gemm.transpose_b ? at[1] * depth : at[1]];
      const int64_t along_row = gemm.transpose_a ? shape[0] : 1;
      const int64_t along_column = gemm.transpose_b ? 1 : shape[1];
      double sum = accumulates ? read(gemm.c, at) : 0;
      double magnitude = std::abs(sum);
      for (int64_t k = 0; k < depth; ++k) {
        const double product = row[k * along_row] * column[k * along_column];
        sum += product;
        magnitude += product < 0 ? -product : product;
      }
      check_exact(gemm.c->scalar, magnitude);
      write(gemm.c, at, converted(gemm.c->scalar, sum));
    });
  }

  void execute(const Reduce& reduce) {
    const Scalar scalar = reduce.source->scalar;
    Shape rows = reduce.source->constant_shape();
    const int64_t length = std::exchange(rows[reduce.dim], 1);
    for_each_point(rows, [&](Shape at) {
      Shape to = at;
      if (reduce.destination->rank() < std::ssize(to)) to.erase(to.begin() + reduce.dim);
      std::vector<double> terms;
      for (; at[reduce.dim] < length; ++at[reduce.dim]) terms.push_back(read(reduce.source, at));
      if (reduce.accumulate) terms.push_back(read(reduce.destination, to));
      double result = terms[0];
      double magnitude = std::abs(result);
      for (size_t i = 1; i < terms.size(); ++i) {
        result = combined(reduce.combine, scalar, result, terms[i]);
        magnitude += std::abs(terms[i]);
      }
      if (reduce.combine == Op::Add) check_exact(scalar, magnitude);
      write(reduce.destination, to, result);
    });
  }

  const Call& call_;
  Shape block_;
  const Jump* jump_ = nullptr;  // on its way to its loop
  std::unordered_map<const BufferNode*, Array> arrays_;
  std::unordered_map<const ExprNode*, double> variables_;
};

// A tensor's bytes, aligned as its buffer promises and no better.
class Storage {
 public:
  Storage(const Buffer& tensor, const std::vector<double>& values)
      : scalar_(tensor->scalar), size_(byte_size(scalar_)), alignment_(tensor->alignment) {
    lines_.resize((alignment_ + values.size() * size_) / sizeof(Line) + 1);
    for (size_t i = 0; i < values.size(); ++i) {
      const uint64_t bits = bits_of(values[i]);
      std::memcpy(data() + i * size_, &bits, size_);
    }
  }

  uint8_t* data() { return lines_[0].bytes.data() + alignment_; }

  double operator[](size_t i) {
    uint64_t bits = 0;
    std::memcpy(&bits, data() + i * size_, size_);
    switch (scalar_) {
      case Scalar::F64: return std::bit_cast<double>(bits);
      case Scalar::F32: return std::bit_cast<float>(static_cast<uint32_t>(bits));
      case Scalar::BF16: return std::bit_cast<float>(static_cast<uint32_t>(bits << 16));
      case Scalar::F16: return std::bit_cast<_Float16>(static_cast<uint16_t>(bits));
      default: return static_cast<double>(wrap_to(scalar_, static_cast<int64_t>(bits)));
    }
  }

 private:
  struct alignas(128) Line {
    std::array<uint8_t, 128> bytes;
  };

  uint64_t bits_of(double value) const {
    switch (scalar_) {
      case Scalar::F64: return std::bit_cast<uint64_t>(value);
      case Scalar::F32: return std::bit_cast<uint32_t>(static_cast<float>(value));
      case Scalar::BF16: return std::bit_cast<uint32_t>(static_cast<float>(value)) >> 16;
      case Scalar::F16: return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
      default: return static_cast<uint64_t>(std::llround(value));
    }
  }

  Scalar scalar_;
  size_t size_;
  size_t alignment_;
  std::vector<Line> lines_;
};

Program lower_and_verify(const Program& program, const Target& target) {
  Stage stage = Stage::Tile;
  return lower(program, target, [&](std::string_view pass, const Program& result) {
    if (pass == "infer-layouts") stage = Stage::LaidOut;
    if (pass == "lower-tiles" || pass == "serialize-tiles") stage = Stage::Scalar;
    try {
      // From flatten-indices on the program is between stages, and `lower` verifies the end.
      if (pass == "flatten-indices") stage = Stage::Thread;
      if (stage != Stage::Thread) verify(result, stage);
    } catch (const Error& error) {
      fail("after {}: {}", pass, error.what());
    }
  });
}

// Bypasses the kernel cache, which a test should not fill.
void run_on_host(const Call& lowered, const Target& target, std::vector<void*> tensors) {
  struct alignas(1024) Page {
    std::array<uint8_t, 1024> bytes;
  };
  const Program& program = lowered.program;
  for (const Kernel& kernel : program.kernels) {
    const HostCode code = load_host_code(generate_code(kernel, target).image, symbol_name(kernel));
    Shape scalars = sizes_in(lowered, kernel.scalars);
    std::vector<void*> arguments;
    for (const Buffer& pointer : kernel.pointers) {
      void*& address = tensors[std::ranges::find(program.tensors, pointer) - program.tensors.begin()];
      arguments.push_back(static_cast<void*>(&address));
    }
    for (int64_t& scalar : scalars) arguments.push_back(&scalar);
    std::vector<Page> shared(kernel.shared_bytes / sizeof(Page) + 1);
    for_each_point(sizes_in(lowered, {kernel.grid.begin(), kernel.grid.end()}), [&](const Shape& block) {
      code.function(arguments.data(), block[0], block[1], block[2], shared.data());
    });
  }
}

}  // namespace

std::optional<Memory> interpret(const Call& call) {
  try {
    return Interpreter(call).run();
  } catch (const Undefined&) {
    return std::nullopt;
  }
}

std::string fault_on(std::string_view chip, Call call, const Memory& expected) {
  const Target target = chip == "host" ? host_target(1) : gpu_target(chip);
  const std::vector<Buffer> tensors = call.program.tensors;
  std::vector<Storage> storage;
  std::vector<void*> addresses;
  for (const std::vector<double>& values : initial_memory(call)) {
    addresses.push_back(storage.emplace_back(tensors[storage.size()], values).data());
  }
  for (Kernel& kernel : call.program.kernels) kernel.cluster = std::min(kernel.cluster, target.max_cluster);
  try {
    call.program = lower_and_verify(call.program, target);
    if (target.is_sequential()) {
      run_on_host(call, target, addresses);
    } else {
      simulate(call.program, target, call.scalars, addresses);
    }
  } catch (const std::exception& error) {
    return error.what();
  }
  for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    for (size_t i = 0; i < expected[tensor].size(); ++i) {
      if (storage[tensor][i] == expected[tensor][i]) continue;
      return format("wrong result: {} has {} at offset {}, not {}", tensors[tensor]->name, storage[tensor][i], i,
                    expected[tensor][i]);
    }
  }
  return "";
}

}  // namespace tile::testing
