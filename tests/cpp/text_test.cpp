#include "ir/text.h"

#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <random>

#include "ir/builder.h"
#include "ir/verifier.h"

namespace tile {
namespace {

using testing::HasSubstr;
using testing::StrEq;
using testing::ThrowsMessage;

// Every construct and every field, away from its default, exactly as it is printed.
constexpr std::string_view kEverything = R"(scalar m: i32 in 1..4096 by 8
scalar pitch: i64 in 0..1000000
scalar alpha: f32
scalar seed: i32 data
nonce token: i64 data
tensor a: f16[m, 64] strides [pitch, 1'i64] align 2 outside -inf'f16
tensor c: f32[m, 64] strides [64'i64, 1'i64]
workspace flags: i64[(m + 63) / 64] strides [1'i64]

kernel "tiles \x22quoted\x22\x0a" grid [m / 64 * 2, 3] threads 256 cluster 2 blocks_per_unit 2 {
  shared tile: f16[2, 64, 64] align 1024
  shared full: u64[2]
  fragment sum: f32[64, 64]
  fragment top: f32[64] spans_cluster layout([64] register(2: dim 0 += 1) thread(4: replica, 32: dim 0 += 2) block(2: replica))
  shared partial: f32[64]
  let row = cluster_index() * 64
  roles {
    role threads 128 registers 40 {
      if elected() {
        copy a[row +: 64, 0 +: 64] -> tile[0, 0 +: 64, 0 +: 64] bulk mbarrier &full[0] multicast
      }
    }
    role threads 128 {
      for k = 0 to m step 64 pipelined stages 3 {
        copy a[k +: 64, 0 +: 64] -> tile[1, 0 +: 64, 0 +: 64] async
        gemm tile[0, 0 +: 64, 0 +: 64], tile[1, 0 +: 64, 0 +: 64] -> sum transpose_a transpose_b accumulate 0 < k async tf32 instruction 2
        gemm_wait pending 1
      }
      gemm_wait on sum
      reduce max sum dim 1 -> top accumulate scratch partial
      parallel (i, j: i32 in 0..63 data) over [64, 64] layout([64, 64] register(32: dim 1 += 1) thread(64: dim 0 += 1, 2: dim 1 += 32)) {
        sum[i, j] = select(i <= j && !(seed == 0) || i != 3, exp(sum[i, j] - top[i]), -inf'f32) * alpha
      }
      copy sum -> c[row +: 64, 0 +: 64]
    }
  }
}

kernel "threads" grid [1] threads 64 shared_bytes 8192 overlaps_predecessor {
  shared tile: f16[64, 64] align 1024 layout([64, 64] offset(64: dim 1 += 1, 64: dim 0 += 1) swizzle(8, 8, 64)) address 0
  local part: f16[8]
  tensor_map a dims [1, 0] box [64, 64] swizzle 128
  pass pointers [c, flags]
  pass scalars [m, token]
  let lane: i32 in 0..31 = thread_index(0..63) - wave_index(0..1) * 32
  load_matrix(&tile[(lane ^ cluster_rank(0..1)) * 8], false) -> part[0 lanes 8]
  for i = 0 to 4 vectorized {
    let wide = f32(slice(concat(part[0 lanes 4], bitcast(7'u64, f16x4)), 2, 4))
    c[block_index(1, 0..2) if i < m] = fma(wide, splat(0.1, 4), c[0'i64 lanes 4 if lane < m]) may_defer
  }
  if m - (lane - 1) < ((m >> 2) & 1) {
    signal(&flags[0'i64], token)
  } else {
    barrier(0, 64)
  }
}

kernel "scalars" grid [1] threads 32 cooperative {
  local old: i32[1]
  shared bytes: e4m3[64]
  shared words: i32[16] views bytes
  for i = 0 to 4 while old[0] < 9 {
    words[i] = pop_count(seed) atomic max release previous old
    if i == 2 {
      break
    } else {
      continue
    }
  }
  print(bytes[0], 0.5'e5m2) text "a \x22", " and ", ""
}
)";

Program with_body(Block body) { return {.kernels = {Kernel{.name = "k", .body = std::move(body)}}}; }

Expr round_trip(const Expr& value) {
  const Program parsed = parse_program(print(with_body({{Let{variable_for("x", value), value}}})));
  return parsed.kernels[0].body[0].as<Let>()->value;
}

auto fails_with(const std::string& message) { return ThrowsMessage<Error>(StrEq(message)); }

TEST(Text, EveryConstructPrintsAsItWasWritten) { EXPECT_EQ(print(parse_program(kEverything)), kEverything); }

TEST(Text, FieldsLandWhereTheyBelong) {
  const Program program = parse_program(kEverything, "all.tile");
  EXPECT_EQ(program.scalars[0]->bounds, (Bounds{1, 4096, 8}));
  EXPECT_FALSE(program.scalars[1]->is_data);
  EXPECT_TRUE(program.scalars[3]->is_data);
  EXPECT_EQ(program.tensors[0]->strides[0].get(), program.scalars[1].get());
  EXPECT_EQ(program.kernels[0].name, "tiles \"quoted\"\n");
  EXPECT_EQ(program.kernels[1].pointers[1], program.workspaces[0]);
  EXPECT_EQ(program.kernels[1].tensor_maps[0].dims, (std::vector<int>{1, 0}));

  const For& loop = *program.kernels[0].body[1].as<Roles>()->roles[1].body[0].as<For>();
  EXPECT_EQ(loop.variable->bounds, (Bounds{0, 4095, 64}));
  EXPECT_EQ(loop.body[0].as<Copy>()->destination.extents, (Shape{1, 64, 64}));
  EXPECT_EQ(loop.body[1].as<Gemm>()->instruction, 2);
  EXPECT_EQ(loop.body[1].where.prefix(), "all.tile:26: ");
}

TEST(Text, DefaultsMayBeLeftOut) {
  const Program program = parse_program(R"(
    tensor x: f32[4, 32]  // dense
    kernel "k" threads 32 { if thread_index() > 3 { x[0,
        thread_index()] = 1.5 } })");
  verify(program, Stage::Tile);
  EXPECT_EQ(print(program), R"(tensor x: f32[4, 32] strides [32'i64, 1'i64]

kernel "k" grid [1] threads 32 {
  if 3 < thread_index(0..31) {
    x[0, thread_index(0..31)] = 1.5
  }
}
)");
}

TEST(Text, BuiltProgramsSurviveWithTheirLocations) {
  const Expr n = variable("n", Scalar::I32, {1, 1 << 20, 4});
  const Buffer x = dense_global_buffer("x", Scalar::BF16, {n, 32});
  const Buffer tile = with_layout(shared_buffer("x", Scalar::BF16, {16, 32}), swizzled_slabs({16, 32}, {1, 0}, 2));
  Builder b;
  b.pipelined(0, ceil_div(n, 16), 2, [&](const Expr& step) {
    b.copy({x, {b.let("row", step * 16), 0}, {16, 32}}, tile);
    b.parallel({16, 32}, [&](const Exprs& i) { b.store(x, {step * 16 + i[0], i[1]}, load(tile, i) * 0.3 + 1); });
  });
  Program program = with_body(b.finish());
  program.scalars = {n};
  program.tensors = {x};

  const std::string text = print(program, {.locations = true});
  const Program parsed = parse_program(text);
  verify(parsed, Stage::Tile);
  EXPECT_EQ(print(parsed, {.locations = true}), text);
  EXPECT_EQ(parsed.kernels[0].body[0].where.prefix(), program.kernels[0].body[0].where.prefix());
  EXPECT_EQ(parsed.kernels[0].body[0].as<For>()->variable->bounds,
            program.kernels[0].body[0].as<For>()->variable->bounds);
}

TEST(Text, NamesAreUniqueAndInert) {
  Program program;
  for (const char* name : {"i", "i", "i.1", "", "7 }\nkernel \"", "true", "é"}) {
    program.scalars.push_back(data_variable(name, Scalar::F32));
  }
  const std::string text = print(program);
  EXPECT_EQ(text,
            "scalar i: f32\nscalar i.1: f32\nscalar i_1: f32\nscalar _: f32\nscalar _7___kernel__: f32\n"
            "scalar true.1: f32\nscalar __: f32\n");
  EXPECT_EQ(print(parse_program(text)), text);
}

TEST(Text, KeywordsMayNameBuffersAndVariables) {
  for (const char* name : {"parallel", "for", "let", "shared", "if", "lanes", "to", "nan", "f32", "async", "else"}) {
    const Buffer buffer = local_buffer(name, Scalar::I32);
    const Expr value = data_variable(name, Scalar::I32);
    const std::string text = print(with_body({{Let{value, load(buffer, {0})}},
                                              {If{value < 1, {}, {}}},
                                              {Store{buffer, {value}, value}},
                                              {Copy{buffer, buffer}}}));
    EXPECT_EQ(print(parse_program(text)), text) << name;
  }
}

TEST(Text, FloatsKeepTheirBits) {
  std::mt19937_64 random(1);
  std::vector<double> values = {0.0, -0.0, 1e22, 5e-324, 1e-45, 16777216.0, INFINITY, -INFINITY, NAN, -NAN};
  for (int i = 0; i < 200; ++i) {
    values.push_back(std::bit_cast<double>(random()));
    values.push_back(std::bit_cast<float>(static_cast<uint32_t>(random())));
  }
  values.push_back(std::bit_cast<double>(0x7ff8'0000'2000'0000));
  for (const Scalar scalar : {Scalar::F16, Scalar::BF16, Scalar::F32, Scalar::F64}) {
    for (const double value : values) {
      const Expr before = real_constant(scalar, value);
      const Expr after = round_trip(before);
      EXPECT_EQ(after->type, before->type);
      EXPECT_EQ(std::bit_cast<uint64_t>(after->real), std::bit_cast<uint64_t>(before->real)) << print(before);
    }
  }
}

TEST(Text, IntegersKeepTheirExtremes) {
  for (const Scalar scalar : {Scalar::I8, Scalar::U8, Scalar::I32, Scalar::U32, Scalar::I64, Scalar::U64}) {
    for (const int64_t value : {INT64_MIN, int64_t{INT32_MIN}, int64_t{-1}, INT64_MAX}) {
      EXPECT_TRUE(same(round_trip(constant(scalar, value)), constant(scalar, value)));
    }
  }
}

TEST(Text, SharedSubexpressionsArePrintedOnce) {
  Expr value = cast(Scalar::F32, block_index());
  for (int i = 0; i < 60; ++i) value = value * value + 1;
  const std::string text = print(value);
  EXPECT_LT(text.size(), 2000U);
  EXPECT_EQ(print(round_trip(value)), text);
}

TEST(Text, ErrorsGiveLineAndColumn) {
  const auto parsing = [](const std::string& body) {
    return [=] { parse_program("tensor x: f32[8]\nkernel \"k\" {\n" + body + "\n}\n", "k.tile"); };
  };
  EXPECT_THAT(parsing("  x[i] = 1.0"), fails_with("k.tile:3:5: no variable 'i' is in scope"));
  EXPECT_THAT(parsing("  y[0] = 1.0"), fails_with("k.tile:3:3: no buffer 'y' is declared"));
  EXPECT_THAT(parsing("  x[0] ="), fails_with("k.tile:3:9: expected an expression, but the line ends"));
  EXPECT_THAT(parsing("  x[0] = 1.0 2.0"), fails_with("k.tile:3:14: expected the end of the line, found '2.0'"));
  EXPECT_THAT(parsing("  x[0] = min(1.0)"), fails_with("k.tile:3:10: min takes 2 operands, not 1"));
  EXPECT_THAT(parsing("  x[0] = 300'u8"), fails_with("k.tile:3:10: 300 does not fit in u8"));
  EXPECT_THAT(parsing("  x[0] = #1"), fails_with("k.tile:3:10: #1 is not defined earlier in this expression"));
  EXPECT_THAT(parsing("  x[0] = $"), fails_with("k.tile:3:10: unexpected character 0x24"));
  EXPECT_THAT(parsing("  local x: f32[1]"), fails_with("k.tile:3:9: 'x' is already declared"));
  EXPECT_THAT(parsing("  local y: f33[1]"), fails_with("k.tile:3:12: 'f33' is not a type"));
  EXPECT_THAT(parsing("  if true {"), fails_with("k.tile:5:1: expected a statement, but the text ends"));
  EXPECT_THAT(parsing("  shared y: f32[8] layout([8] offset(2: dim 0 += 1))"),
              ThrowsMessage<Error>(HasSubstr("k.tile:3:26: ")));
}

TEST(Text, DepthIsLimited) {
  const auto parsing = [](std::string start, const std::string& piece) {
    for (int i = 0; i < 20000; ++i) start += piece;
    return [=] { parse_program("kernel \"k\" {\n" + start); };
  };
  for (const char* piece : {"(", "!", "1 + ", "abs("}) {
    EXPECT_THAT(parsing("let x = ", piece), ThrowsMessage<Error>(HasSubstr("more than 400 levels deep")));
  }
  EXPECT_THAT(parsing("", "if true {"), ThrowsMessage<Error>(HasSubstr("blocks are nested more than 100 deep")));
}

TEST(Text, DamagedTextIsRefusedOrPrintsBack) {
  std::mt19937 random(2);
  int refused = 0;
  for (int round = 0; round < 1500; ++round) {
    std::string text(kEverything);
    const std::string piece = text.substr(random() % text.size(), random() % 6);
    text.replace(random() % text.size(), random() % 6, piece);
    Program program;
    try {
      program = parse_program(text);
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::StartsWith("<ir>:"));
      ++refused;
      continue;
    }
    const std::string printed = print(program);
    EXPECT_EQ(print(parse_program(printed)), printed);
  }
  EXPECT_GT(refused, 500);
  EXPECT_LT(refused, 1500);
}

}  // namespace
}  // namespace tile
