// PTX to a cubin through the ptxas inside NVIDIA's NVRTC, which PyTorch ships. It is opened on first use, needs no GPU
// and runs in parallel. nvJitLink would take PTX directly, but it assembles for separate linking, and ptxas then
// ignores setmaxnreg (message C7504).
#pragma once

#include <string>

namespace tile {

// What ptxas says in Binary::log.
struct AssemblerReport {
  int registers = 0;    // per thread, at launch
  int stack_bytes = 0;  // per thread: spills, and local buffers with run-time indices
  int spill_bytes = 0;  // stored
  // A message C75xx: products were serialised, a wait or fence was inserted, or SetRegisters was ignored.
  bool has_performance_warning = false;
};

// Throws an Error if the log holds no such report.
AssemblerReport parse_assembler_report(const std::string& log);

namespace codegen {

struct Cubin {
  std::string image;
  std::string log;
};

Cubin assemble_ptx(const std::string& ptx, const std::string& chip);
std::string ptx_assembler_id();

}  // namespace codegen
}  // namespace tile
