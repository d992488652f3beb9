// One module's way through LLVM.
#pragma once

#include <llvm-c/TargetMachine.h>

#include <memory>
#include <shared_mutex>
#include <string>

#include "codegen/codegen.h"

namespace llvm {
class LLVMContext;
class Module;
}  // namespace llvm

namespace tile::codegen {

class Compilation {
 public:
  // `features` is LLVM's list of them: "+avx2,+fma".
  Compilation(const Target& target, const std::string& features, CodegenOptions options);
  ~Compilation();

  llvm::Module& module() { return *module_; }
  // Links in the functions of a bitcode library that the module calls, marked to be inlined.
  void link_library(std::string_view bitcode);
  // What is hoisted from a loop holds a register all through it, and through any loops inside. Call on finished code.
  void hoist_only_from_inner_loops();
  // Runs `passes`, given in the syntax of LLVM's opt, and generates code: PTX for NVIDIA and an object for the others.
  Binary finish(const std::string& passes);

 private:
  std::string generate(llvm::Module& module, LLVMCodeGenFileType kind);

  const Target& target_;
  CodegenOptions options_;
  std::string errors_;
  std::unique_ptr<LLVMOpaqueTargetMachine, void (*)(LLVMTargetMachineRef)> machine_;
  std::unique_ptr<llvm::LLVMContext> context_;
  std::unique_ptr<llvm::Module> module_;
};

// Guards LLVM's options and its list of targets. Compiling reads them; registering a target and running lld write them.
std::shared_mutex& llvm_globals();

// Each vendor's part of generate_code and toolchain_id.
Binary generate_nvidia(const Kernel& kernel, const Target& target, CodegenOptions options);
Binary generate_amd(const Kernel& kernel, const Target& target, CodegenOptions options);
Binary generate_host(const Kernel& kernel, const Target& target, CodegenOptions options);
std::string host_toolchain_id(const Target& target);

}  // namespace tile::codegen
