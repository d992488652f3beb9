// Blocks of statements, kernels and programs. A tracer cannot wrap a body in a callback, so it fills a Builder for
// each body and hands that to the enclosing one.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "ir/builder.h"
#include "ir/text.h"
#include "ir/verifier.h"
#include "ir/walk.h"
#include "python/bindings.h"
#include "python/ir_handles.h"

namespace tile {
namespace {

namespace nb = nanobind;

std::vector<Buffer> unwrapped(const std::vector<BufferHandle>& handles) {
  std::vector<Buffer> buffers;
  buffers.reserve(handles.size());
  for (const BufferHandle& handle : handles) buffers.push_back(handle.buffer);
  return buffers;
}

std::vector<BufferHandle> wrapped(const std::vector<Buffer>& buffers) {
  std::vector<BufferHandle> handles;
  handles.reserve(buffers.size());
  for (const Buffer& buffer : buffers) handles.push_back({buffer});
  return handles;
}

void add_loop(Builder& self, Location where, const Expr& counter, const std::array<Expr, 3>& range, int stages,
              Builder& body) {
  const LoopKind kind = stages > 0 ? LoopKind::Pipelined : LoopKind::Serial;
  self.append({For{counter, range[0], range[1], range[2], body.finish(), kind, stages}, where});
}

void bind_scalar_statements(nb::class_<Builder>& builder) {
  builder
      .def("let", [](Builder& self, Location where, std::string name,
                     const Expr& value) { return self.let(std::move(name), value, where); })
      .def("bind", [](Builder& self, Location where, const Expr& variable,
                      const Expr& value) { self.append({Let{variable, value}, where}); })
      .def("store", [](Builder& self, Location where, const BufferHandle& to, Exprs indices,
                       const Expr& value) { self.store(to.buffer, std::move(indices), value, where); })
      .def("branch", [](Builder& self, Location where, const Expr& condition, Builder& then,
                        Builder& otherwise) { self.append({If{condition, then.finish(), otherwise.finish()}, where}); })
      .def("loop", &add_loop)
      .def("vectorized",
           [](Builder& self, Location where, const Expr& counter, int64_t lanes, Builder& body) {
             self.append({For{counter, 0, lanes, 1, body.finish(), LoopKind::Vectorized}, where});
           })
      .def("instruction",
           [](Builder& self, Location where, std::string_view name, Exprs inputs, Exprs outputs) {
             const std::optional<Opcode> opcode = opcode_named(name);
             if (!opcode) fail("there is no instruction {}", name);
             self.instruction(*opcode, std::move(inputs), std::move(outputs), where);
           })
      .def("extend", [](Builder& self, Builder& other) { self.append(other.finish()); });
}

void bind_tile_operations(nb::class_<Builder>& builder) {
  builder
      .def("parallel",
           [](Builder& self, Location where, Exprs counters, Shape extents, Builder& body) {
             self.append({Parallel{std::move(counters), std::move(extents), body.finish()}, where});
           })
      .def("copy", [](Builder& self, Location where, Region source,
                      Region destination) { self.copy(std::move(source), std::move(destination), where); })
      .def("gemm",
           [](Builder& self, Location where, Region a, Region b, const BufferHandle& c, bool transpose_a,
              bool transpose_b, const Expr& accumulate) {
             self.gemm(std::move(a), std::move(b), c.buffer, {transpose_a, transpose_b, accumulate}, where);
           })
      .def("reduce", [](Builder& self, Location where, std::string_view combine, const BufferHandle& source, int dim,
                        const BufferHandle& destination, bool accumulate) {
        self.reduce(known_op(combine), source.buffer, dim, destination.buffer, accumulate, where);
      });
}

bool any_access(const Program& program, const Buffer& buffer, bool only_writes) {
  return std::ranges::any_of(program.kernels, [&](const Kernel& kernel) {
    return only_writes ? writes(kernel.body, buffer) : std::ranges::count(buffers_in(kernel.body), buffer) != 0;
  });
}

void bind_program(nb::module_& module) {
  nb::class_<Kernel>(module, "Kernel")
      .def("__init__", [](Kernel* self, std::string name, const std::array<Expr, 3>& grid, int threads, Builder& body) {
        new (self) Kernel{.name = std::move(name), .grid = grid, .threads = threads, .body = body.finish()};
      });
  nb::class_<Program>(module, "Program")
      .def("__init__",
           [](Program* self, Exprs scalars, const std::vector<BufferHandle>& tensors,
              const std::vector<BufferHandle>& workspaces, std::vector<Kernel> kernels) {
             new (self) Program{.scalars = std::move(scalars),
                                .tensors = unwrapped(tensors),
                                .workspaces = unwrapped(workspaces),
                                .kernels = std::move(kernels)};
           })
      .def_prop_ro("scalars", [](const Program& self) { return self.scalars; })
      .def_prop_ro("tensors", [](const Program& self) { return wrapped(self.tensors); })
      .def("touches", [](const Program& self, const BufferHandle& b) { return any_access(self, b.buffer, false); })
      .def("writes", [](const Program& self, const BufferHandle& b) { return any_access(self, b.buffer, true); })
      .def("verify", [](const Program& self) { verify(self, Stage::Tile); })
      .def(
          "text", [](const Program& self, bool locations) { return print(self, {.locations = locations}); },
          nb::arg("locations") = false);
}

}  // namespace

void bind_statements(nb::module_& module) {
  nb::class_<Location>(module, "Location")
      .def("__init__",
           [](Location* self, std::string_view file, int line) { new (self) Location(Location::in_file(file, line)); })
      .def_prop_ro("prefix", &Location::prefix);
  nb::class_<Builder> builder(module, "Builder");
  builder.def(nb::init<>());
  bind_scalar_statements(builder);
  bind_tile_operations(builder);
  bind_program(module);
}

}  // namespace tile
