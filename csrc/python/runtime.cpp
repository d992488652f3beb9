#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "ir/text.h"
#include "python/bindings.h"
#include "runtime/compile.h"
#include "runtime/cuda_driver.h"
#include "runtime/device.h"
#include "runtime/disk_cache.h"
#include "runtime/hip_driver.h"

namespace tile {
namespace {

namespace nb = nanobind;

std::vector<Binary> assemble(std::string_view text, std::string_view chip) {
  const Program program = parse_program(text);
  const Target target = gpu_target(chip);
  const std::string key = program_key(program, target, {});
  return generate_binaries(lower_program(program, target, key), target, key);
}

}  // namespace

void bind_runtime(nb::module_& module) {
  nb::class_<Device>(module, "Device")
      .def_prop_ro("chip", [](const Device& device) { return device.target().name; })
      .def_prop_ro("units", [](const Device& device) { return device.target().units; });
  module.def("host_device", &host_device, nb::rv_policy::reference);
  module.def("cuda_device", [](int ordinal) { return &cuda_device(ordinal); }, nb::rv_policy::reference);
  module.def("hip_device", &hip_device, nb::rv_policy::reference);
  module.def("simulated_device", &simulated_device, nb::rv_policy::reference);
  module.def(
      "exchange_simulation", [](Device* device) { return std::exchange(current_simulation(), device); },
      nb::arg("device").none(), nb::rv_policy::reference);
  module.def("current_simulation", [] { return current_simulation(); }, nb::rv_policy::reference);
  module.def("cuda_driver_version", &cuda::driver_version);
  module.def("hip_runtime_version", &hip::runtime_version);

  nb::class_<Binary>(module, "Binary")
      .def_prop_ro("image", [](const Binary& binary) { return nb::bytes(binary.image.data(), binary.image.size()); })
      .def_ro("assembly", &Binary::assembly)
      .def_ro("log", &Binary::log);
  module.def("assemble", &assemble);

  module.def("cache_directory", &cache_directory);
  module.def("enable_cache", &enable_disk_cache);
  module.def("is_cache_enabled", &is_disk_cache_enabled);
  module.def("cache_key",
             [](const std::vector<std::string>& parts) { return cache_key({parts.begin(), parts.end()}); });
  module.def("read_cache_entry", &read_cache_entry);
  module.def("write_cache_entry", [](const std::string& key, const std::vector<std::string>& parts) {
    write_cache_entry(key, {parts.begin(), parts.end()});
  });
  module.def("compile_counts", [] {
    const CompileCounts counts = compile_counts();
    return std::pair(counts.compiled, counts.loaded_from_disk);
  });
}

}  // namespace tile
