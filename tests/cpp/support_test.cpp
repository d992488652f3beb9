#include <gtest/gtest.h>

#include "support/error.h"

TEST(Support, ErrorsCrossTheLibraryBoundary) { EXPECT_THROW(tile::ensure(false, "nothing"), tile::InternalError); }
