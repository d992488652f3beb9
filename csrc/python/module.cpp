#include "python/bindings.h"

NB_MODULE(_C, module) { module.attr("torch_release") = TILE_TORCH_RELEASE; }
