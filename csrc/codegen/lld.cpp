#include "codegen/lld.h"

#include <lld/Common/Driver.h>
#include <llvm/ADT/ScopeExit.h>
#include <llvm/ADT/SmallString.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Support/Signals.h>

#include <mutex>

#include "codegen/compilation.h"

LLD_HAS_DRIVER(elf)

namespace tile::codegen {
namespace {

void check(std::error_code error) {
  if (error) fail("linking a kernel needs a temporary folder: {}. Set TMPDIR to a writable one", error.message());
}

void run_lld(const std::string& input, const std::string& output) {
  static bool is_usable = true;
  const std::unique_lock lock(llvm_globals());
  ensure(is_usable, "lld did not crash in an earlier link");
  std::string messages;
  llvm::raw_string_ostream stream(messages);
  const lld::Result result =
      lld::lldMain({"ld.lld", "-shared", "--no-undefined", "--threads=1", input.c_str(), "-o", output.c_str()}, stream,
                   stream, {{lld::Gnu, &lld::elf::link}});
  // lld takes over SIGINT and others to remove its output, and does not hand them back.
  llvm::sys::unregisterHandlers();
  is_usable = result.canRunAgain;
  if (result.retCode != 0) fail("lld cannot link the kernel: {}", messages);
}

}  // namespace

std::string link_shared_object(const std::string& object) {
  llvm::SmallString<128> folder;
  check(llvm::sys::fs::createUniqueDirectory("torch_tile", folder));
  const llvm::scope_exit remove_folder([&] { std::ignore = llvm::sys::fs::remove_directories(folder); });
  const std::string input = std::string(folder) + "/kernel.o";
  const std::string output = std::string(folder) + "/kernel.so";

  std::error_code error;
  llvm::raw_fd_ostream file(input, error);
  check(error);
  file << object;
  file.close();
  error = file.error();
  file.clear_error();  // or its destructor ends the process
  check(error);

  run_lld(input, output);
  const auto linked = llvm::MemoryBuffer::getFile(output);
  check(linked.getError());
  return (*linked)->getBuffer().str();
}

}  // namespace tile::codegen
