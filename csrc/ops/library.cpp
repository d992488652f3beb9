#include <torch/library.h>

// Claims the namespace. Each operator's file adds to it with TORCH_LIBRARY_FRAGMENT.
TORCH_LIBRARY(tile, library) { (void)library; }
