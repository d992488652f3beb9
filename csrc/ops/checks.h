// For checking operators' arguments, whose sizes may be symbolic.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/core/SymIntArrayRef.h>

#include <algorithm>
#include <string>

namespace tile {

inline std::string dtype_name(c10::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

inline bool is_one(const c10::SymInt& size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); }

// For sizes that depend on data, this defers the check to run time.
inline bool expect_equal(const c10::SymInt& x, const c10::SymInt& y) {
  return x.sym_eq(y).expect_true(__FILE__, __LINE__);
}

inline bool broadcasts_to(c10::SymIntArrayRef sizes, c10::SymIntArrayRef target) {
  return sizes.size() <= target.size() &&
         std::equal(sizes.rbegin(), sizes.rend(), target.rbegin(),
                    [](const auto& size, const auto& wanted) { return is_one(size) || expect_equal(size, wanted); });
}

}  // namespace tile
