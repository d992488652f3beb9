// Expressions and buffers. Types, operations and scopes go by their names in the IR's text.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ir/text.h"
#include "python/bindings.h"
#include "python/ir_handles.h"

namespace tile {
namespace {

namespace nb = nanobind;

using BoundsTuple = std::tuple<int64_t, int64_t, int64_t>;

nb::object constant_value(const Expr& expr) {
  if (expr->op != Op::Constant) return nb::none();
  if (is_float(expr->type.scalar)) return nb::float_(expr->real);
  if (expr->type.scalar == Scalar::Bool) return nb::bool_(expr->integer != 0);
  return expr->type.scalar == Scalar::U64 ? nb::int_(static_cast<uint64_t>(expr->integer)) : nb::int_(expr->integer);
}

Exprs variables_in(const Expr& expr) {
  Exprs found;
  visit(expr, [&](const Expr& node) {
    if (node->op == Op::Variable) found.push_back(node);
  });
  return found;
}

bool is_provably_inside(const Expr& access) {
  const Exprs& shape = access->buffer->shape;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const Bounds& index = access->args[dim + 1]->bounds;
    if (index.min < 0 || index.max >= shape[dim]->bounds.min) return false;
  }
  return true;
}

// The same value where `condition` holds. Elsewhere it touches no memory, and no register that may not exist.
Expr only_where(const Expr& condition, const Expr& value) {
  return transform(value, [&](const Expr& node) {
    if (node->op != Op::Load) return node;
    const bool in_registers = node->buffer->scope == Scope::Fragment || node->buffer->scope == Scope::Local;
    if (in_registers && is_provably_inside(node)) return node;
    Exprs args = node->args;
    args[0] = args[0] && condition;
    return with_args(node, std::move(args));
  });
}

void bind_expr(nb::module_& module) {
  nb::class_<Expr>(module, "Expr")
      .def(nb::init<const Expr&>())
      .def_prop_ro("op", [](const Expr& expr) { return name_of(expr->op); })
      .def_prop_ro("scalar", [](const Expr& expr) { return name_of(expr->type.scalar); })
      .def_prop_ro("lanes", [](const Expr& expr) { return expr->type.lanes; })
      .def_prop_ro("name", [](const Expr& expr) { return expr->name; })
      .def_prop_ro("operands", [](const Expr& expr) { return expr->args; })
      .def_prop_ro("constant", &constant_value)
      .def_prop_ro("bounds",
                   [](const Expr& e) { return BoundsTuple(e->bounds.min, e->bounds.max, e->bounds.multiple_of); })
      .def_prop_ro("is_data", [](const Expr& expr) { return expr->is_data; })
      .def_prop_ro("structural_hash", [](const Expr& expr) { return expr->hash; })
      .def_prop_ro("reads_memory",
                   [](const Expr& expr) { return contains(expr, [](const Expr& n) { return n->op == Op::Load; }); })
      .def("variables", &variables_in)
      .def("same_as", &same)
      .def("substitute",
           [](const Expr& expr, const Exprs& old, const Exprs& now) { return substitute(expr, old, now); })
      .def("__str__", [](const Expr& expr) { return print(expr); });

  module.def("constant", [](std::string_view type, int64_t value) { return constant(known_scalar(type), value); });
  module.def("real_constant", [](std::string_view type, double x) { return real_constant(known_scalar(type), x); });
  module.def("variable", [](std::string name, std::string_view type, BoundsTuple bounds) {
    return variable(std::move(name), known_scalar(type), std::make_from_tuple<Bounds>(bounds));
  });
  module.def("data_variable", [](std::string name, std::string_view type) {
    return data_variable(std::move(name), known_scalar(type));
  });
  module.def("thread_index", &thread_index);
  module.def("block_index", &block_index);
  module.def("apply", [](std::string_view op, Exprs args) { return tile::apply(known_op(op), std::move(args)); });
  module.def("cast", [](std::string_view type, const Expr& value) { return cast(known_scalar(type), value); });
  module.def("bitcast", [](std::string_view type, int lanes, const Expr& value) {
    return bitcast({known_scalar(type), lanes}, value);
  });
  module.def("concat", &concat);
  module.def("lanes_of", [](const Expr& vector, int first, int lanes) { return slice(vector, first, lanes); });
  module.def("load", [](const BufferHandle& from, const Exprs& indices) { return load(from.buffer, indices); });
  module.def("address_of", [](const BufferHandle& of, const Exprs& indices) { return address_of(of.buffer, indices); });
  module.def("decode_nibble",
             [](std::string_view kind, const Expr& bits) { return decode_nibble(known_nibble(kind), bits); });
  module.def("encode_nibble",
             [](std::string_view kind, const Expr& value) { return encode_nibble(known_nibble(kind), value); });
  module.def("load_nibble", [](std::string_view kind, const BufferHandle& from, Exprs indices) {
    return load_nibble(known_nibble(kind), from.buffer, std::move(indices));
  });
  module.def("only_where", &only_where);
}

void bind_buffer(nb::module_& module) {
  nb::class_<BufferHandle>(module, "Buffer")
      .def_prop_ro("name", [](const BufferHandle& self) { return self.buffer->name; })
      .def_prop_ro("scalar", [](const BufferHandle& self) { return name_of(self.buffer->scalar); })
      .def_prop_ro("shape", [](const BufferHandle& self) { return self.buffer->shape; })
      .def_prop_ro("strides", [](const BufferHandle& self) { return self.buffer->strides; })
      .def_prop_ro("alignment", [](const BufferHandle& self) { return self.buffer->alignment; });
  module.def("global_buffer", [](std::string name, std::string_view type, Exprs shape, const Exprs& strides,
                                 int64_t alignment) {
    return BufferHandle{global_buffer(std::move(name), known_scalar(type), std::move(shape), strides, alignment)};
  });
  module.def("absolute_buffer", [](std::string name, std::string_view type, Exprs shape, const Exprs& strides) {
    BufferNode node = *global_buffer(std::move(name), known_scalar(type), std::move(shape), strides, 16);
    node.address = 0;
    return BufferHandle{make_buffer(std::move(node))};
  });
  module.def("shared_buffer", [](std::string name, std::string_view type, const Shape& shape) {
    return BufferHandle{shared_buffer(std::move(name), known_scalar(type), shape)};
  });
  module.def("fragment_buffer", [](std::string name, std::string_view type, const Shape& shape) {
    return BufferHandle{fragment_buffer(std::move(name), known_scalar(type), shape)};
  });
  module.def("local_buffer", [](std::string name, std::string_view type, const Shape& shape) {
    return BufferHandle{local_buffer(std::move(name), known_scalar(type), shape)};
  });
  module.def("view_of", [](const BufferHandle& base, std::string name, std::string_view type, const Exprs& shape) {
    return BufferHandle{view_of(base.buffer, std::move(name), known_scalar(type), shape)};
  });

  nb::class_<Region>(module, "Region")
      .def("__init__", [](Region* self, const BufferHandle& of, Exprs origin, Shape extents) {
        new (self) Region(of.buffer, std::move(origin), std::move(extents));
      });
}

}  // namespace

void bind_expressions(nb::module_& module) {
  bind_expr(module);
  bind_buffer(module);
}

}  // namespace tile
