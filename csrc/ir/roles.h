#pragma once

#include "ir/program.h"

namespace tile {

// For front ends whose kernels give different work to different warps, by testing the thread's index. Afterwards no
// tile operation sits under such a test: either the whole block runs it, or the kernel has roles. There, a barrier for
// the block means the warps that reach it, and SetRegisters gives the role its budget.
//
// The kernel's own numbered barriers must count down from 15.
void assign_roles(Kernel& kernel);

}  // namespace tile
