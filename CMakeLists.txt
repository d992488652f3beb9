# Four libraries, left in torch_tile/ so that the source tree can be imported:
#   libtile_core.so  the compiler and runtime, with LLVM inside. Needs neither PyTorch nor Python
#   libtile_ops.so   the PyTorch operators
#   _C               the Python bindings
#   _executor        the Python bindings that handle tensors, for torch.compile and users' kernels
cmake_minimum_required(VERSION 4.4)
project(torch_tile C CXX)

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "torch_tile needs GCC 16 or later, but ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_ID} "
                      "${CMAKE_CXX_COMPILER_VERSION}. Remove ${PROJECT_BINARY_DIR}, and set CC and CXX")
endif()

option(TILE_TESTS "Build the C++ tests" ON)

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_LINK_DEPENDS_NO_SHARED ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/torch_tile)

find_package(LLVM 22.1 REQUIRED CONFIG HINTS /usr/lib/llvm-22)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
include(cmake/dependencies.cmake)
include(cmake/codegen.cmake)

if(NOT CMAKE_BUILD_TYPE)
  add_compile_options(-O1)
endif()
# NDEBUG as in the LLVM and PyTorch binaries. Our own checks are always on.
add_compile_definitions(NDEBUG)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition)
# Messages name kernels' lines from the root of the source tree. ccache hands the compiler relative paths.
add_compile_options(-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/= -fmacro-prefix-map=../=)
add_link_options(-B${LLVM_TOOLS_BINARY_DIR} -fuse-ld=lld LINKER:--as-needed,--gc-sections)

set(core_folders support layout ir targets passes codegen sim runtime kernels graph)
list(TRANSFORM core_folders REPLACE "(.+)" "csrc/\\1/*.cpp")
file(GLOB core_sources CONFIGURE_DEPENDS ${core_folders})
add_library(tile_core SHARED ${core_sources})
target_include_directories(tile_core PUBLIC csrc)
target_link_libraries(tile_core PRIVATE tile_llvm Threads::Threads ${CMAKE_DL_LIBS})
# LLVM stays hidden, as Triton brings another into the process. The build id keys the kernel cache.
target_link_options(tile_core PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map,--build-id=fast,-z,defs)
# The simulator's inner loops gain from vectorisation.
file(GLOB simulator_sources csrc/sim/*.cpp)
set_source_files_properties(${simulator_sources} PROPERTIES COMPILE_OPTIONS -O2)

file(GLOB ops_sources CONFIGURE_DEPENDS csrc/ops/*.cpp)
add_library(tile_ops SHARED ${ops_sources})
target_link_libraries(tile_ops PRIVATE tile_core tile_torch)

file(GLOB python_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
nanobind_add_module(_C NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${python_sources})
target_link_libraries(_C PRIVATE tile_core)
target_compile_options(_C PRIVATE -idirafter${torch_dir}/include)  # for its copy of pybind11
set_source_files_properties(csrc/python/module.cpp PROPERTIES COMPILE_DEFINITIONS TILE_TORCH_RELEASE="${torch_release}")

# Apart from _C, which has to load beside any PyTorch in order to say which one it needs.
file(GLOB executor_sources CONFIGURE_DEPENDS csrc/ops/python/*.cpp)
Python_add_library(_executor MODULE WITH_SOABI ${executor_sources})
target_link_libraries(_executor PRIVATE tile_ops tile_core tile_torch ${torch_dir}/lib/libtorch_python.so)
target_compile_options(_executor PRIVATE -fvisibility=hidden)

# LibTorch is found because `import torch` has loaded it.
set_target_properties(tile_ops _C _executor PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
add_custom_target(libraries DEPENDS tile_core tile_ops _C _executor)

# clang-tidy may otherwise read the standard library of an older GCC.
set(standard_headers "$<FILTER:${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES},INCLUDE,/c[+][+]>")
file(GENERATE OUTPUT tidy.cfg CONTENT "$<JOIN:$<LIST:TRANSFORM,${standard_headers},PREPEND,-stdlib++-isystem >,\n>\n")

if(TILE_TESTS)
  find_package(GTest REQUIRED)
  # Once loaded under the driver's name, the mock is what the runtime's dlopen finds.
  find_path(CUDA_INCLUDE_DIR cuda.h HINTS ${torch_dir}/../nvidia/cu13/include /usr/local/cuda/include REQUIRED)
  add_library(mock_cuda SHARED tests/cpp/mock_cuda/mock_cuda.cpp)
  target_include_directories(mock_cuda SYSTEM PRIVATE ${CUDA_INCLUDE_DIR})
  set_source_files_properties(tests/cpp/runtime_test.cpp PROPERTIES COMPILE_OPTIONS -isystem${CUDA_INCLUDE_DIR})
  set_target_properties(mock_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY mock_cuda)

  # Likewise for HIP. Triton, which PyTorch depends on, carries its headers.
  find_path(HIP_INCLUDE_DIR hip/hip_runtime_api.h HINTS ${torch_dir}/../triton/backends/amd/include /opt/rocm/include REQUIRED)
  add_library(mock_hip SHARED tests/cpp/mock_hip/mock_hip.cpp)
  target_include_directories(mock_hip SYSTEM PRIVATE ${HIP_INCLUDE_DIR})
  set_source_files_properties(tests/cpp/hip_runtime_test.cpp PROPERTIES COMPILE_OPTIONS -isystem${HIP_INCLUDE_DIR})
  set_source_files_properties(tests/cpp/hip_runtime_test.cpp tests/cpp/mock_hip/mock_hip.cpp
                              PROPERTIES COMPILE_DEFINITIONS __HIP_PLATFORM_AMD__)
  set_target_properties(mock_hip PROPERTIES OUTPUT_NAME amdhip64 LIBRARY_OUTPUT_DIRECTORY mock_hip)

  file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(tile_tests ${test_sources})
  target_link_libraries(tile_tests PRIVATE tile_core mock_cuda mock_hip GTest::gtest_main GTest::gmock)
  target_compile_options(tile_tests PRIVATE -O0)
  set_source_files_properties(tests/cpp/reference.cpp PROPERTIES COMPILE_OPTIONS -O1)  # it interprets whole kernels

  # Apart from the mocks: it runs on whichever real GPU it finds.
  file(GLOB device_test_sources CONFIGURE_DEPENDS tests/device/*.cpp)
  add_executable(tile_device_tests ${device_test_sources})
  target_link_libraries(tile_device_tests PRIVATE tile_core GTest::gtest_main)
  target_compile_options(tile_device_tests PRIVATE -O0)
endif()
