# The interface libraries tile_llvm and tile_torch, and nanobind.

function(ask_python result code)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "${code}" OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE
                  COMMAND_ERROR_IS_FATAL ANY)
  set(${result} ${answer} PARENT_SCOPE)
endfunction()

# LLVM and lld, linked statically. lld's own CMake package would bring the shared LLVM.
llvm_map_components_to_libnames(llvm_libraries NVPTX X86 AMDGPU orcjit passes irreader linker lto dtlto option)
add_library(tile_llvm INTERFACE)
target_include_directories(tile_llvm SYSTEM INTERFACE ${LLVM_INCLUDE_DIRS})
target_link_libraries(tile_llvm INTERFACE ${LLVM_LIBRARY_DIR}/liblldELF.a ${LLVM_LIBRARY_DIR}/liblldCommon.a
                                          ${llvm_libraries})
# lld initialises every target that LLVM was built with. Empty stand-ins keep the unused ones out of the library.
set(unused_targets ${LLVM_TARGETS_TO_BUILD})
list(REMOVE_ITEM unused_targets NVPTX X86 AMDGPU)
set(stand_ins "")
foreach(target ${unused_targets})
  foreach(part Target TargetInfo TargetMC AsmPrinter AsmParser)
    string(APPEND stand_ins "__attribute__((weak)) void LLVMInitialize${target}${part}(void) {}\n")
  endforeach()
endforeach()
# Debian's LLVM refers to Polly from link-time optimisation, which never runs: lld only sees object files.
set_target_properties(LLVMExtensions PROPERTIES INTERFACE_LINK_LIBRARIES LLVMSupport)
string(APPEND stand_ins "__attribute__((weak)) void _Z18getPollyPluginInfov(void) { __builtin_trap(); }\n")
file(CONFIGURE OUTPUT unused_targets.c CONTENT "${stand_ins}")
target_sources(tile_llvm INTERFACE ${PROJECT_BINARY_DIR}/unused_targets.c)

# LibTorch's device-neutral half. Its own CMake package would demand a CUDA toolkit.
ask_python(torch_dir "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
ask_python(torch_release "import importlib.metadata as m; print(*m.version('torch').split('.')[:2], sep='.')")
find_path(JSON_INCLUDE_DIR nlohmann/json.hpp REQUIRED)  # the headers for vmap include it, but PyTorch does not ship it
add_library(tile_torch INTERFACE)
target_include_directories(tile_torch SYSTEM INTERFACE ${torch_dir}/include ${torch_dir}/include/torch/csrc/api/include
                                                       ${JSON_INCLUDE_DIR})
# GCC misreads c10's SmallVector and ArrayRef.
target_compile_options(tile_torch INTERFACE -Wno-maybe-uninitialized -Wno-dangling-reference)
target_link_libraries(tile_torch INTERFACE ${torch_dir}/lib/libtorch_cpu.so ${torch_dir}/lib/libc10.so)

ask_python(nanobind_ROOT "import nanobind; print(nanobind.cmake_dir())")
find_package(nanobind REQUIRED CONFIG)
