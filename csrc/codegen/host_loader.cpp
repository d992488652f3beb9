#include "codegen/host_loader.h"

#include <dlfcn.h>
#include <llvm/ExecutionEngine/Orc/AbsoluteSymbols.h>
#include <llvm/ExecutionEngine/Orc/ExecutionUtils.h>
#include <llvm/ExecutionEngine/Orc/ObjectLinkingLayer.h>
#include <llvm/ExecutionEngine/Orc/SelfExecutorProcessControl.h>

#include <cstdarg>
#include <cstdio>

#include "codegen/codegen.h"

namespace tile {
namespace {

namespace orc = llvm::orc;

// A search in libmvec goes on to the libraries it depends on, libm and libc.
void* math_library() {
  static void* const library = [] {
    void* handle = dlopen("libmvec.so.1", RTLD_LAZY);
    if (handle == nullptr) fail("kernels for the CPU need glibc's vector math library: {}", dlerror());
    return handle;
  }();
  return library;
}

thread_local std::optional<std::string> failure;

int report_failure(const char* pattern, ...) {  // NOLINT(modernize-avoid-variadic-functions): generated code calls it
  if (failure) return 0;
  std::array<char, 1024> text = {};
  va_list values;
  va_start(values, pattern);
  const int length = std::vsnprintf(text.data(), text.size(), pattern, values);
  va_end(values);
  failure = text.data();
  return length;
}

// Each object has a session of its own, so loading shares no state and ending the session frees the code.
class LoadedObject {
 public:
  LoadedObject()
      : session_(llvm::cantFail(
            orc::SelfExecutorProcessControl::Create(nullptr, std::make_unique<orc::InPlaceTaskDispatcher>()))),
        linker_(session_) {
    session_.setErrorReporter([this](llvm::Error error) { errors_ += llvm::toString(std::move(error)) + ". "; });
  }
  ~LoadedObject() { llvm::consumeError(session_.endSession()); }

  HostFunction load(const std::string& image, const std::string& symbol) {
    orc::JITDylib& code = session_.createBareJITDylib("kernel");
    code.addGenerator(
        std::make_unique<orc::DynamicLibrarySearchGenerator>(llvm::sys::DynamicLibrary(math_library()), '\0'));
    const orc::ExecutorSymbolDef reporter(orc::ExecutorAddr::fromPtr(&report_failure), llvm::JITSymbolFlags::Exported);
    check(code.define(orc::absoluteSymbols({{session_.intern(codegen::kReportFailure), reporter}})), symbol);
    check(linker_.add(code, llvm::MemoryBuffer::getMemBufferCopy(image)), symbol);
    auto found = session_.lookup({&code}, symbol);
    check(found.takeError(), symbol);
    return found->toPtr<HostFunction>();
  }

 private:
  void check(llvm::Error error, const std::string& symbol) const {
    if (error) fail("cannot load the code of {}: {}{}", symbol, errors_, llvm::toString(std::move(error)));
  }

  std::string errors_;
  orc::ExecutionSession session_;
  orc::ObjectLinkingLayer linker_;
};

}  // namespace

void* codegen::find_host_function(const std::string& name) { return dlsym(math_library(), name.c_str()); }

std::optional<std::string> codegen::take_host_failure() { return std::exchange(failure, std::nullopt); }

HostCode load_host_code(const std::string& image, const std::string& symbol) {
  auto object = std::make_shared<LoadedObject>();
  const HostFunction function = object->load(image, symbol);
  return {function, std::move(object)};
}

}  // namespace tile
