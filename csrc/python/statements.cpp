// Blocks of statements, kernels and programs. A tracer cannot wrap a body in a callback, so it fills a Builder for
// each body and hands that to the enclosing one.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "ir/builder.h"
#include "ir/compose.h"
#include "ir/roles.h"
#include "ir/split_at_barriers.h"
#include "ir/syntax.h"
#include "ir/text.h"
#include "ir/verifier.h"
#include "ir/walk.h"
#include "ir/widen_fragments.h"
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

MemoryOrder known_order(std::string_view name) { return enumerator<MemoryOrder>(syntax::kMemoryOrderNames, name); }

Opcode known_opcode(std::string_view name) {
  const std::optional<Opcode> opcode = opcode_named(name);
  if (!opcode) fail("there is no instruction {}", name);
  return *opcode;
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
      .def("repeat", [](Builder& self, Location where,
                        Builder& body) { self.repeat([&] { self.append(body.finish()); }, where); })
      .def("jump", [](Builder& self, Location where, bool leaves_loop) { self.append({Jump{leaves_loop}, where}); })
      .def("instruction", [](Builder& self, Location where, std::string_view name,
                             Exprs inputs) { self.instruction(known_opcode(name), std::move(inputs), {}, where); })
      .def("message", [](Builder& self, Location where, std::string_view name, std::vector<std::string> text,
                         Exprs values) { self.message(known_opcode(name), std::move(text), std::move(values), where); })
      .def("extend", [](Builder& self, Builder& other) { self.append(other.finish()); });
}

void bind_composed_operations(nb::class_<Builder>& builder) {
  builder
      .def("atomic",
           [](Builder& self, Location where, std::string_view combine, const BufferHandle& to, Exprs indices,
              const Expr& value, std::string_view order) {
             self.atomic(known_op(combine), to.buffer, std::move(indices), value, known_order(order), where);
           })
      .def("fetch_atomic",
           [](Builder& self, Location where, std::string_view combine, const BufferHandle& to, Exprs indices,
              const Expr& value, std::string_view order) {
             return self.fetch_atomic(known_op(combine), to.buffer, std::move(indices), value, known_order(order),
                                      where);
           })
      .def("store_nibble",
           [](Builder& self, Location where, std::string_view kind, const BufferHandle& to, Exprs indices,
              const Expr& value) {
             store_nibble(self, known_nibble(kind), to.buffer, std::move(indices), value, where);
           })
      .def("scan", [](Builder& self, Location where, std::string_view combine, const Region& source, int dim,
                      const Region& destination,
                      bool reverse) { scan(self, known_op(combine), source, dim, destination, reverse, where); })
      .def("shuffle",
           [](Builder& self, Location where, std::string_view kind, const Expr& value, const Expr& operand, int width,
              const Expr& lane, const Expr& members) {
             constexpr std::array<std::string_view, 4> kKinds = {"index", "up", "down", "xor"};
             return shuffle(self, enumerator<ShuffleKind>(kKinds, kind), value, operand, width, lane, members, where);
           })
      .def("ballot", [](Builder& self, Location where, const Expr& condition,
                        const Expr& members) { return ballot(self, condition, members, where); })
      .def("active_lanes", [](Builder& self, Location where) { return active_lanes(self, where); });
}

void bind_tile_operations(nb::class_<Builder>& builder) {
  builder
      .def("parallel",
           [](Builder& self, Location where, Exprs counters, Shape extents, Builder& body) {
             self.append({Parallel{std::move(counters), std::move(extents), body.finish()}, where});
           })
      .def("copy", [](Builder& self, Location where, Region source,
                      Region destination) { self.copy(std::move(source), std::move(destination), where); })
      .def("announced_copy",
           [](Builder& self, Location where, Region source, Region destination, const Expr& mbarrier, bool by_each) {
             const CopyMode mode = by_each ? CopyMode::Bulk : CopyMode::Blocking;
             self.append({Copy{std::move(source), std::move(destination), mode, mbarrier, false, true}, where});
           })
      .def("gemm",
           [](Builder& self, Location where, Region a, Region b, const BufferHandle& c, bool transpose_a,
              bool transpose_b, const Expr& accumulate, bool tf32) {
             self.gemm(std::move(a), std::move(b), c.buffer,
                       {.transpose_a = transpose_a, .transpose_b = transpose_b, .accumulate = accumulate, .tf32 = tf32},
                       where);
           })
      .def("reduce", [](Builder& self, Location where, std::string_view combine, const BufferHandle& source, int dim,
                        const BufferHandle& destination, bool accumulate) {
        self.reduce(known_op(combine), source.buffer, dim, destination.buffer, accumulate, where);
      });
}

bool any_access(const Program& program, const Buffer& buffer, bool only_writes) {
  const auto matches = [&](const Access& access) {
    return (access.buffer == buffer || access.buffer->base == buffer) && (access.writes || !only_writes);
  };
  return std::ranges::any_of(program.kernels,
                             [&](const Kernel& kernel) { return std::ranges::any_of(accesses(kernel.body), matches); });
}

void bind_program(nb::module_& module) {
  nb::class_<Kernel>(module, "Kernel")
      .def("__init__", [](Kernel* self, std::string name, const std::array<Expr, 3>& grid, int threads, int cluster,
                          Builder& body) {
        new (self) Kernel{
            .name = std::move(name), .grid = grid, .threads = threads, .cluster = cluster, .body = body.finish()};
        split_at_barriers(*self);
        widen_fragments(*self);
        assign_roles(*self);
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
  bind_composed_operations(builder);
  bind_tile_operations(builder);
  bind_program(module);
}

}  // namespace tile
