// Targets and passes are driven through LLVM's C interface, whose headers take a fraction of the time to compile.
#include "codegen/compilation.h"

#include <llvm-c/Core.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <llvm/Analysis/LoopInfo.h>
#include <llvm/Bitcode/BitcodeReader.h>
#include <llvm/IR/Dominators.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/OptBisect.h>
#include <llvm/IR/Verifier.h>
#include <llvm/Linker/Linker.h>
#include <llvm/Support/CommandLine.h>
#include <llvm/Transforms/Utils/LoopUtils.h>

#include <algorithm>
#include <mutex>

namespace tile::codegen {
namespace {

void register_nvptx() {
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
  // Shared addresses in 32 bits. This is set as the option's default because lld resets all options when it runs.
  llvm::cl::Option* short_pointers = llvm::cl::getRegisteredOptions().lookup("nvptx-short-ptr");
  ensure(short_pointers != nullptr, "LLVM has the option nvptx-short-ptr");
  static_cast<llvm::cl::opt<bool>*>(short_pointers)->setInitialValue(true);
}

void register_amdgpu() {
  LLVMInitializeAMDGPUTargetInfo();
  LLVMInitializeAMDGPUTarget();
  LLVMInitializeAMDGPUTargetMC();
  LLVMInitializeAMDGPUAsmPrinter();
}

void register_x86() {
  LLVMInitializeX86TargetInfo();
  LLVMInitializeX86Target();
  LLVMInitializeX86TargetMC();
  LLVMInitializeX86AsmPrinter();
}

// Registers the vendor's backend on first use.
const char* triple_of(Vendor vendor) {
  struct Backend {
    const char* triple;
    void (*initialize)();
    std::once_flag once;
  };
  static Backend nvidia{"nvptx64-nvidia-cuda", register_nvptx};
  static Backend amd{"amdgcn-amd-amdhsa", register_amdgpu};
  static Backend host{"x86_64-unknown-linux-gnu", register_x86};
  Backend& backend = vendor == Vendor::Nvidia ? nvidia : vendor == Vendor::Amd ? amd : host;
  std::call_once(backend.once, [&] {
    const std::unique_lock lock(llvm_globals());
    backend.initialize();
  });
  return backend.triple;
}

std::string take_message(char* message) {
  std::string text = message;
  LLVMDisposeMessage(message);
  return text;
}

// Without a handler, LLVM ends the process on an error.
void collect_error(LLVMDiagnosticInfoRef diagnostic, void* errors) {
  if (LLVMGetDiagInfoSeverity(diagnostic) != LLVMDSError) return;
  *static_cast<std::string*>(errors) += take_message(LLVMGetDiagInfoDescription(diagnostic)) + "\n";
}

class LeaveOut : public llvm::OptPassGate {
 public:
  LeaveOut(std::initializer_list<llvm::StringRef> passes) : passes_(passes) {}

  bool isEnabled() const override { return true; }
  bool shouldRunPass(llvm::StringRef pass, llvm::StringRef /*function*/) const override {
    return !std::ranges::contains(passes_, pass);
  }

 private:
  std::vector<llvm::StringRef> passes_;
};

}  // namespace

std::shared_mutex& llvm_globals() {
  static std::shared_mutex mutex;
  return mutex;
}

Compilation::Compilation(const Target& target, const std::string& features, CodegenOptions options)
    : target_(target),
      options_(options),
      machine_(nullptr, LLVMDisposeTargetMachine),
      context_(std::make_unique<llvm::LLVMContext>()),
      module_(std::make_unique<llvm::Module>("kernel", *context_)) {
  context_->setDiscardValueNames(!options.listings);
  LLVMContextSetDiagnosticHandler(llvm::wrap(context_.get()), collect_error, &errors_);
  // ptxas makes these optimisations again, and they are slow on unrolled code.
  static auto* const left_to_ptxas = new LeaveOut{"slsr", "nary-reassociate", "early-machinelicm", "machinelicm"};
  if (target.vendor == Vendor::Nvidia) context_->setOptPassGate(*left_to_ptxas);

  const char* triple = triple_of(target.vendor);
  const std::shared_lock lock(llvm_globals());
  LLVMTargetRef backend = nullptr;
  char* message = nullptr;
  if (LLVMGetTargetFromTriple(triple, &backend, &message) != 0) internal_error(take_message(message));
  machine_.reset(LLVMCreateTargetMachine(backend, triple, target.name.c_str(), features.c_str(),
                                         LLVMCodeGenLevelDefault, LLVMRelocPIC, LLVMCodeModelDefault));
  LLVMSetTarget(llvm::wrap(module_.get()), triple);
  LLVMTargetDataRef layout = LLVMCreateTargetDataLayout(machine_.get());
  LLVMSetModuleDataLayout(llvm::wrap(module_.get()), layout);
  LLVMDisposeTargetData(layout);
}

Compilation::~Compilation() = default;

void Compilation::link_library(std::string_view bitcode) {
  const std::shared_lock lock(llvm_globals());
  auto library = llvm::getLazyBitcodeModule(llvm::MemoryBufferRef(bitcode, "library"), *context_);
  if (!library) fail("LLVM cannot read the math library for {}: {}", target_.name, llvm::toString(library.takeError()));
  (*library)->setTargetTriple(module_->getTargetTriple());
  (*library)->setDataLayout(module_->getDataLayout());

  const auto absorb = [](llvm::Module& module, const llvm::StringSet<>& linked) {
    for (const auto& name : linked) {
      llvm::GlobalValue* global = module.getNamedValue(name.getKey());
      if (global == nullptr || global->isDeclaration()) continue;
      global->setLinkage(llvm::GlobalValue::InternalLinkage);
    }
    // A call that is left over would make the assembler serialise warpgroup products.
    for (llvm::Function& function : module) {
      if (!function.hasLocalLinkage()) continue;
      function.removeFnAttr(llvm::Attribute::NoInline);
      function.addFnAttr(llvm::Attribute::AlwaysInline);
    }
  };
  if (llvm::Linker::linkModules(*module_, std::move(*library), llvm::Linker::LinkOnlyNeeded, absorb)) {
    internal_error("linking the math library: " + errors_);
  }
}

void Compilation::hoist_only_from_inner_loops() {
  static auto* const machine_hoisting = new LeaveOut{"early-machinelicm"};
  context_->setOptPassGate(*machine_hoisting);
  for (llvm::Function& function : *module_) {
    if (function.isDeclaration()) continue;
    const llvm::LoopInfo loops{llvm::DominatorTree(function)};
    for (llvm::Loop* loop : loops.getLoopsInPreorder()) {
      if (!loop->isInnermost()) llvm::addStringMetadataToLoop(loop, "llvm.licm.disable", 1);
    }
  }
}

Binary Compilation::finish(const std::string& passes) {
  const std::shared_lock lock(llvm_globals());
  llvm::raw_string_ostream complaints(errors_);
  if (llvm::verifyModule(*module_, &complaints)) internal_error("invalid LLVM IR: " + errors_);

  LLVMPassBuilderOptionsRef defaults = LLVMCreatePassBuilderOptions();
  LLVMErrorRef failure = LLVMRunPasses(llvm::wrap(module_.get()), passes.c_str(), machine_.get(), defaults);
  LLVMDisposePassBuilderOptions(defaults);
  if (failure != nullptr) internal_error(llvm::toString(llvm::unwrap(failure)));

  Binary binary;
  if (options_.listings) binary.llvm_ir = take_message(LLVMPrintModuleToString(llvm::wrap(module_.get())));
  if (target_.vendor == Vendor::Nvidia) {
    binary.assembly = generate(*module_, LLVMAssemblyFile);
    return binary;
  }
  if (options_.listings) {
    // Generating code rewrites the module.
    const std::unique_ptr<llvm::Module> copy(llvm::unwrap(LLVMCloneModule(llvm::wrap(module_.get()))));
    binary.assembly = generate(*copy, LLVMAssemblyFile);
  }
  binary.image = generate(*module_, LLVMObjectFile);
  return binary;
}

std::string Compilation::generate(llvm::Module& module, LLVMCodeGenFileType kind) {
  char* message = nullptr;
  LLVMMemoryBufferRef buffer = nullptr;
  const bool failed =
      LLVMTargetMachineEmitToMemoryBuffer(machine_.get(), llvm::wrap(&module), kind, &message, &buffer) != 0;
  std::string code(LLVMGetBufferStart(buffer), LLVMGetBufferSize(buffer));
  LLVMDisposeMemoryBuffer(buffer);
  if (failed) internal_error(take_message(message));
  if (!errors_.empty()) fail("LLVM cannot compile the kernel for {}: {}", target_.name, errors_);
  return code;
}

}  // namespace tile::codegen
