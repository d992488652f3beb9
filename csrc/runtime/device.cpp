#include "runtime/device.h"

#include "runtime/compile.h"
#include "runtime/once_map.h"

namespace tile {
namespace {

OnceMap<std::pair<const Device*, std::string>, Executable> executables;

}  // namespace

const Executable& Device::compile(const Program& program) {
  const std::string key = program_key(program, target_, toolchain_);
  return executables.get({this, key}, [&] { return load(program, key); });
}

}  // namespace tile
