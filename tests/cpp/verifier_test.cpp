#include "ir/verifier.h"

#include <gmock/gmock.h>

#include "ir/text.h"

namespace tile {
namespace {

using testing::HasSubstr;

std::string verdict(const Program& program, Stage stage) {
  try {
    verify(program, stage);
    return "legal";
  } catch (const Error& error) {
    return error.what();
  }
}

// The body starts on line 10.
std::string verdict(const std::string& body, Stage stage = Stage::Tile) {
  return verdict(parse_program(R"(scalar n: i32 in 0..1000
      tensor x: f32[n, 64]
      kernel "k" threads 128 {
        shared a: f16[64, 32]
        shared b: f16[64, 128]
        fragment c: f32[64, 64]
        fragment d: f32[64, 64]
        fragment top: f32[64]
        local r: i32[4]
      )" + body + "\n}",
                               "k.py"),
                 stage);
}

TEST(Verifier, Types) {
  EXPECT_EQ(verdict("x[0, 0] = 1"), "k.py:10: x holds f32, but the value stored is i32");
  EXPECT_EQ(verdict("let v = n + 1'i64"), "k.py:10: add cannot take (i32, i64) and give i64, in n + 1'i64");
  EXPECT_THAT(verdict("let v = a[0, 0] * a[0, 1]"), HasSubstr("mul cannot take (f16, f16)"));
  EXPECT_THAT(verdict("let v = slice(r[0 lanes 4], 3, 2)"), HasSubstr("slice cannot take (i32x4) and give i32x2"));
  EXPECT_THAT(verdict("let v = bitcast(n, f64)"), HasSubstr("bitcast cannot take (i32) and give f64"));
  EXPECT_EQ(verdict("let v: f32 = n"), "k.py:10: v is f32, but its value is i32");
  EXPECT_EQ(verdict("if n {}"), "k.py:10: if: the condition must be a bool, not i32");
  EXPECT_THAT(verdict("for i = 0 to 4'i64 {}"), HasSubstr("one integer type, not i32, i32, i64 and i32"));
  EXPECT_EQ(verdict("for i = 0 to n step 0 {}"), "k.py:10: for: the step must be positive, not 0");
  EXPECT_THAT(verdict("for i = 0 to n vectorized {}"), HasSubstr("from 0 to a constant by 1, not from 0 to n by 1"));
}

TEST(Verifier, Accesses) {
  EXPECT_EQ(verdict("x[0] = 1.0"), "k.py:10: x takes 2 indices, not 1");
  EXPECT_EQ(verdict("r[0] = r[0.5]"), "k.py:10: an index of r must be an integer, but 0.5 is f32");
  EXPECT_THAT(verdict("let v = r[0 lanes 4 if splat(true, 2)]"), HasSubstr("each of 4 lanes, not boolx2"));
  EXPECT_EQ(verdict("let v = &r[0]"), "k.py:10: r lives in registers, so it has no address");
}

TEST(Verifier, Scopes) {
  Program program = parse_program("scalar n: i32\ntensor x: i32[4]\nkernel \"k\" {\nlet v = n\nx[0] = v\n}", "k.py");
  ASSERT_EQ(verdict(program, Stage::Tile), "legal");
  const Block body = program.kernels[0].body;
  const auto with_body = [&](Block other) {
    program.kernels[0].body = std::move(other);
    return verdict(program, Stage::Tile);
  };
  EXPECT_EQ(with_body({{If{true, body, body}}}), "legal");
  EXPECT_THAT(with_body({{If{true, {body[0]}}}, body[1]}), HasSubstr("k.py:5: v is not in scope"));
  EXPECT_EQ(with_body({body[0], {If{true, body}}}), "k.py:4: v is bound twice");
  program.tensors.clear();
  EXPECT_EQ(with_body(body), "k.py:5: x is neither a tensor nor a workspace of the program");
  program.scalars.clear();
  EXPECT_THAT(with_body(body), HasSubstr("k.py:4: n is not in scope"));
  EXPECT_EQ(verdict(parse_program("kernel \"k\" grid [block_index(0)] {}"), Stage::Tile),
            "kernel k: block_index(0) must be an i32 or i64 that follows from the program's scalars");
}

TEST(Verifier, Copies) {
  EXPECT_EQ(verdict("copy x[n, 0 +: 64] -> top"), "legal");
  EXPECT_EQ(verdict("copy a -> c"),
            "k.py:10: copy: the region of a is 64x32 and that of c is 64x64. They must agree but for extents of 1");
  EXPECT_THAT(verdict("copy x[0 +: 32, 0 +: 64] -> a"), HasSubstr("A copy does not transpose"));
  EXPECT_EQ(verdict("copy b[0 +: 64, 100 +: 32] -> a"),
            "k.py:10: copy: b is 64x128, so 32 elements from 100 along dimension 1 lie outside it");
  EXPECT_EQ(verdict("copy x[0 +: 64] -> top"), "k.py:10: copy: x has 2 dimensions, but its region has 1");
  EXPECT_THAT(verdict("copy c -> d async"), HasSubstr("an asynchronous copy goes from global to shared memory"));
  EXPECT_THAT(verdict("copy x[0 +: 64, 0 +: 32] -> a bulk"), HasSubstr("a bulk copy cannot convert f32 to f16"));
}

TEST(Verifier, Products) {
  EXPECT_EQ(verdict("gemm a, b[0 +: 32, 64 +: 64] -> c"), "legal");
  EXPECT_EQ(verdict("gemm a, b -> c"), "k.py:10: gemm: a is 64x32 and b is 64x128, so the inner extents differ");
  EXPECT_EQ(verdict("gemm a, b[0 +: 64, 0 +: 32] -> c"),
            "k.py:10: gemm: a is 64x32 and b is 64x32, so the inner extents differ. Did you mean transpose_b = true?");
  EXPECT_EQ(verdict("gemm a, b -> c transpose_a"),
            "k.py:10: gemm: a is 64x32 (transposed) and b is 64x128, so c must be 32x128, not 64x64");
  EXPECT_THAT(verdict("gemm x[0 +: 64, 0 +: 64], d -> c"), HasSubstr("x must be shared or a whole fragment"));
  EXPECT_THAT(verdict("gemm d, b[0 +: 64, 0 +: 64] -> c"), HasSubstr("d is f32 and b is f16"));
  EXPECT_THAT(verdict("gemm c, d -> c"), HasSubstr("c is both an operand and the result"));
}

TEST(Verifier, Reductions) {
  EXPECT_EQ(verdict("reduce max c dim 1 -> top"), "legal");
  EXPECT_EQ(verdict("reduce max c dim 2 -> top"), "k.py:10: reduce: c is 64x64, so it has no dimension 2");
  EXPECT_EQ(verdict("reduce max c dim 0 -> d"),
            "k.py:10: reduce: c is 64x64, so without dimension 0 d must be 64, not 64x64");
  EXPECT_EQ(verdict("reduce max a dim 1 -> top"), "k.py:10: reduce: a must be a fragment, but it is shared");
  EXPECT_THAT(verdict("reduce xor c dim 1 -> top"), HasSubstr("xor cannot combine f32"));
}

TEST(Verifier, TileOperationsAreCollective) {
  const auto refused = [](const std::string& cause) {
    return HasSubstr("every thread must reach a tile operation, but " + cause + " differs between threads");
  };
  EXPECT_THAT(verdict("parallel (i) over [4] { copy c -> d }"), HasSubstr("may hold only scalar statements"));
  EXPECT_THAT(verdict("let t = thread_index()\nif t < 3 { copy c -> d }"), refused("t < 3"));
  EXPECT_THAT(verdict("for i = 0 to wave_index(0..3) { parallel (j) over [4] {} }"), refused("wave_index(0..3)"));
  EXPECT_THAT(verdict("for i = 0 to n {\nif r[0] < 1 { copy c -> d }\nif elected() { r[0] = 1 } }"),
              refused("r[0] < 1"));
  EXPECT_EQ(verdict("r[0] = n\nif x[r[0], block_index(0)] < 1.0 { copy c -> d }"), "legal");
  EXPECT_EQ(verdict("shared s: f32[64]\nif elected() { copy x[0, 0 +: 64] -> s bulk mbarrier 0 }"), "legal");
}

TEST(Verifier, AsynchronousProductsAreAwaited) {
  const std::string into_c = "gemm a, a -> c transpose_b async\n";
  const std::string into_d = "gemm a, a -> d transpose_b async\n";
  const std::string read_c = "reduce add c dim 0 -> top\n";
  EXPECT_EQ(verdict(into_c + read_c),
            "k.py:11: c is used while an asynchronous gemm may still be writing it. Wait for c first");
  EXPECT_EQ(verdict("for i = 0 to n {" + into_c + "}\ngemm_wait on c\n" + read_c), "legal");
  EXPECT_EQ(verdict(into_c + into_d + "gemm_wait on d\n" + read_c), "legal");
  const std::vector<std::string> too_early = {into_d + into_c + "gemm_wait on d\n" + read_c,
                                              into_c + "gemm_wait\n" + read_c,
                                              into_c + "if n < 3 { gemm_wait on c }\n" + read_c,
                                              "for i = 0 to n {" + read_c + into_c + "}", into_c + "gemm c, c -> d"};
  for (const std::string& body : too_early) {
    EXPECT_THAT(verdict(body), HasSubstr("Wait for c first")) << body;
  }
}

TEST(Verifier, Roles) {
  EXPECT_EQ(verdict("roles { role threads 32 {}\nrole threads 96 { copy c -> d } }"), "legal");
  EXPECT_EQ(verdict("roles { role threads 32 {} }"),
            "k.py:10: roles: the roles have 32 threads in all, but the kernel has 128");
  EXPECT_THAT(verdict("if n < 1 { roles { role threads 128 {} } }"), HasSubstr("only the top level of a kernel"));
}

TEST(Verifier, Instructions) {
  EXPECT_EQ(verdict("shuffle_xor(n, 1) -> r[0]"), "legal");
  EXPECT_EQ(verdict("barrier(0)"), "k.py:10: barrier takes 2 inputs, not 1");
  EXPECT_EQ(verdict("shuffle_xor(n, 1)"), "k.py:10: shuffle_xor has 1 outputs, not 0");
  EXPECT_THAT(verdict("shuffle_xor(n, 1) -> x[0, 0]"), HasSubstr("an output must be a local buffer"));
  EXPECT_THAT(verdict("prefetch_tensor_map(0)"), HasSubstr("0 is not one of the kernel's 0 tensor maps"));
  EXPECT_EQ(verdict("tensor_map x dims [1, 0] box [8, 8]\nbulk_store(0, 0, 0)"),
            "k.py:11: bulk_store takes 4 inputs, not 3");
  EXPECT_EQ(verdict("barrier(0, r[0])", Stage::Thread), "k.py:10: barrier: input 1 must be a constant, not r[0]");
}

TEST(Verifier, LaterStagesAskForMore) {
  EXPECT_EQ(verdict("copy c -> d", Stage::LaidOut), "k.py:10: c has no layout");
  EXPECT_EQ(verdict("parallel (i) over [4] {}", Stage::LaidOut), "k.py:10: this parallel loop has no layout");
  EXPECT_THAT(verdict("copy c -> d", Stage::Scalar), HasSubstr("copy: a tile operation remains"));
  EXPECT_EQ(verdict("top[0] = 0.0", Stage::Scalar), "k.py:10: top is a fragment, but tiles have been lowered");
  EXPECT_EQ(verdict("pass pointers [x]\nx[0'i64] = 0.0", Stage::Thread), "legal");
  EXPECT_EQ(verdict("pass pointers [x]\nx[0] = 0.0", Stage::Thread),
            "k.py:11: an index of x must be i64, but 0 is i32");
  EXPECT_EQ(verdict("x[0'i64] = 0.0", Stage::Thread), "k.py:10: x is not among the kernel's pointers");
  EXPECT_EQ(verdict("r[0] = n", Stage::Thread), "k.py:10: n is not among the kernel's scalars");
  EXPECT_EQ(verdict("let v = a[0]", Stage::Thread),
            "k.py:10: a takes 4096 bytes from address -1, but the kernel has 0 bytes of shared memory");
  EXPECT_THAT(verdict("for i = 0 to 4 vectorized {}", Stage::Thread), HasSubstr("only serial loops"));
}

}  // namespace
}  // namespace tile
