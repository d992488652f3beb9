// Each operation against a table of every place that a layout has.
#include "layout/layout.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>

#include "ir/text.h"
#include "targets/target.h"

namespace tile {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr Axis R = Axis::Register;
constexpr Axis T = Axis::Thread;
constexpr Axis B = Axis::Block;
constexpr Axis O = Axis::Offset;

Shape operator+(Shape a, const Shape& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] += b[i];
  return a;
}

// What each index of an axis adds, by counting through the digits as an odometer does.
std::vector<Shape> count_through(const std::vector<Digit>& digits, Axis axis, size_t rank) {
  std::vector<Shape> steps = {Shape(rank, 0)};
  for (const Digit& digit : digits) {
    if (digit.axis != axis) continue;
    const size_t lower = steps.size();
    for (size_t i = lower; i < lower * digit.extent; ++i) {
      steps.push_back(steps[i - lower]);
      if (digit.dim != Digit::kReplica) steps.back()[digit.dim] += digit.stride;
    }
  }
  return steps;
}

// The elements in each thread's registers, padding included. Threads are numbered through the cluster.
using Table = std::vector<std::vector<Shape>>;

Table table_of(const std::vector<Digit>& digits, size_t rank) {
  const std::vector<Shape> registers = count_through(digits, R, rank);
  Table table;
  for (const Shape& block : count_through(digits, B, rank)) {
    for (const Shape& thread : count_through(digits, T, rank)) {
      for (Shape& element : table.emplace_back(registers)) element = element + thread + block;
    }
  }
  return table;
}

Table table_of(const Layout& layout) { return table_of(layout.digits(), layout.rank()); }

bool is_inside(const Shape& element, const Shape& shape) { return std::ranges::equal(element, shape, std::less()); }

std::set<Shape> set_of(const std::vector<Shape>& elements) { return {elements.begin(), elements.end()}; }

// How many places hold each element of the tile.
std::map<Shape, int> holders(const Layout& layout) {
  std::map<Shape, int> counts;
  for (const std::vector<Shape>& thread : table_of(layout)) {
    for (const Shape& element : thread) {
      if (is_inside(element, layout.shape())) ++counts[element];
    }
  }
  return counts;
}

struct Sample {
  Shape shape;
  std::vector<Digit> digits;  // not canonical

  Layout layout() const { return {shape, digits}; }
};

Sample random_sample(std::mt19937& random, bool may_pad = true) {
  Sample sample{{1, 1}};
  for (int count = 2 + static_cast<int>(random() % 4); count > 0; --count) {
    const int dim = random() % 6 == 0 ? Digit::kReplica : static_cast<int>(random() % 2);
    const int64_t extent = std::array{1, 2, 2, 2, 3, 4, 5}[random() % 7];
    const Axis axis = std::array{T, T, T, B, R, R, R}[random() % (dim == Digit::kReplica ? 4 : 7)];
    sample.digits.push_back({axis, extent, dim, dim == Digit::kReplica ? 0 : sample.shape[dim]});
    if (dim != Digit::kReplica) sample.shape[dim] *= extent;
  }
  std::shuffle(sample.digits.begin(), sample.digits.end(), random);
  for (int64_t& extent : sample.shape) extent -= may_pad && random() % 4 == 0 ? extent / 3 : 0;
  return sample;
}

void for_random_samples(FunctionRef<void(const Sample&, std::mt19937&)> check) {
  std::mt19937 random(1);
  for (int round = 0; round < 400 && !::testing::Test::HasFailure(); ++round) {
    const Sample sample = random_sample(random);
    SCOPED_TRACE(print(sample.layout()));
    check(sample, random);
  }
}

TEST(Layout, TheHeadersExampleHolds) {
  const Layout accumulator({16, 8}, {{R, 2, 1, 1}, {R, 2, 0, 8}, {T, 4, 1, 2}, {T, 8, 0, 1}});
  EXPECT_EQ(accumulator.coordinates(R, int64_t{3}) + accumulator.coordinates(T, int64_t{6}), (Shape{9, 5}));
}

TEST(Layout, RefusesDigitsThatDoNotNest) {
  const auto refused = [](const std::vector<Digit>& digits, const char* message) {
    EXPECT_THAT([&] { Layout({8}, digits); }, ThrowsMessage<Error>(HasSubstr(message)));
  };
  refused({{R, 4, 0, 1}, {T, 2, 0, 2}}, "overlap or leave a gap in dimension 0");
  refused({{R, 4, 0, 1}, {T, 2, 0, 8}}, "overlap or leave a gap in dimension 0");
  refused({{R, 7, 0, 1}}, "covers 7 of a tile of 8");
  refused({{R, 8, 1, 1}}, "a digit of extent 8 along dimension 1");
}

TEST(Layout, CoordinatesAndIndicesAreInverses) {
  for_random_samples([](const Sample& sample, std::mt19937&) {
    const Layout layout = sample.layout();
    EXPECT_EQ(table_of(layout), table_of(sample.digits, 2));
    bool replicated = false;
    Shape last = {0, 0};
    for (const Axis axis : {R, T, B}) {
      const std::vector<Shape> steps = count_through(sample.digits, axis, 2);
      ASSERT_EQ(layout.size(axis), std::ssize(steps));
      std::map<Shape, std::set<int64_t>> replicas;
      for (int64_t index = 0; index < std::ssize(steps); ++index) {
        EXPECT_EQ(layout.coordinates(axis, index), steps[index]);
        const int64_t first = std::ranges::find(steps, steps[index]) - steps.begin();
        // What the other axes add makes no difference.
        const Shape other = layout.coordinates(axis == R ? T : R, layout.size(axis == R ? T : R) - 1);
        EXPECT_EQ(layout.index(axis, steps[index] + other), first);
        EXPECT_EQ(layout.replica(axis, index) == 0, index == first);
        EXPECT_TRUE(replicas[steps[index]].insert(layout.replica(axis, index)).second);
        replicated |= index != first;
      }
      last = last + steps.back();
    }
    const Shape reach = last + Shape{1, 1};
    EXPECT_EQ((Shape{layout.padded_extent(0), layout.padded_extent(1)}), reach);
    EXPECT_EQ(layout.is_padded(), reach != sample.shape);
    EXPECT_EQ(layout.is_replicated(), replicated);
  });
}

TEST(Layout, ExpressionsAgreeWithNumbers) {
  for_random_samples([](const Sample& sample, std::mt19937&) {
    const Layout layout = sample.layout();
    const Expr thread = variable("thread", Scalar::I32, {0, layout.size(T) - 1});
    const Exprs coordinates = layout.coordinates(T, thread);
    const Exprs derived = {coordinates[0], coordinates[1], layout.replica(T, thread), layout.index(T, coordinates)};
    for (int64_t index = 0; index < layout.size(T); ++index) {
      Shape values;
      for (const Expr& expr : derived) values.push_back(evaluate(expr, [&](const Expr&) { return index; }));
      const Shape at = layout.coordinates(T, index);
      EXPECT_EQ(values, (Shape{at[0], at[1], layout.replica(T, index), layout.index(T, at)}));
    }
  });
}

TEST(Layout, EqualMapsAreEqual) {
  EXPECT_EQ(Layout({12}, {{R, 2, 0, 1}, {T, 1, 0, 2}, {R, 3, 0, 2}, {T, 2}, {T, 2, 0, 6}}),
            Layout({12}, {{T, 2}, {T, 2, 0, 6}, {R, 6, 0, 1}}));
  for_random_samples([](const Sample& sample, std::mt19937& random) {
    Sample shuffled = sample;
    std::shuffle(shuffled.digits.begin(), shuffled.digits.end(), random);
    const auto agree = [&](Axis axis) {
      return count_through(sample.digits, axis, 2) == count_through(shuffled.digits, axis, 2);
    };
    EXPECT_EQ(sample.layout() == shuffled.layout(), agree(R) && agree(T) && agree(B));
  });
}

TEST(Layout, RepeatingAppendsShiftedCopies) {
  for_random_samples([](const Sample& sample, std::mt19937&) {
    const Layout layout = sample.layout();
    Table wider = table_of(layout);
    for (std::vector<Shape>& thread : wider) {
      const size_t own = thread.size();
      for (size_t i = 0; i < 2 * own; ++i) thread.push_back(thread[i] + Shape{0, layout.padded_extent(1)});
    }
    EXPECT_EQ(table_of(layout.repeated(R, 3, 1)), wider);
    EXPECT_EQ(layout.repeated(R, 3, 1).shape(), (Shape{sample.shape[0], 3 * layout.padded_extent(1)}));

    std::map<Shape, int> doubled = holders(layout);
    for (auto& [element, count] : doubled) count *= 2;
    EXPECT_EQ(holders(layout.repeated(T, 2, Digit::kReplica)), doubled);
  });
}

TEST(Layout, SelectingProjectsWhatEachThreadHolds) {
  for_random_samples([](const Sample& sample, std::mt19937&) {
    const Table whole = table_of(sample.layout());
    for (const std::vector<int>& dims : {std::vector{1, 0}, {0}, {1}, {Digit::kReplica, 1}, {}}) {
      const Table selected = table_of(sample.layout().select(dims));
      ASSERT_EQ(selected.size(), whole.size());
      for (size_t thread = 0; thread < whole.size(); ++thread) {
        std::set<Shape> projected;
        for (const Shape& element : whole[thread]) {
          Shape picked;
          for (const int dim : dims) picked.push_back(dim == Digit::kReplica ? 0 : element[dim]);
          projected.insert(picked);
        }
        EXPECT_EQ(set_of(selected[thread]), projected);
        EXPECT_EQ(selected[thread].size(), projected.size());
      }
    }
  });
}

TEST(Layout, ACornerLeavesElementsWhereTheyWere) {
  int found = 0;
  for_random_samples([&](const Sample& sample, std::mt19937&) {
    const Table whole = table_of(sample.layout());
    EXPECT_EQ(sample.layout().corner(sample.shape), sample.layout());
    EXPECT_FALSE(sample.layout().corner(sample.shape + Shape{0, 1}));
    for (int64_t width = 1; width < sample.shape[1]; ++width) {
      const std::optional<Layout> corner = sample.layout().corner({sample.shape[0], width});
      if (!corner) continue;
      ++found;
      Table kept = whole;
      for (std::vector<Shape>& thread : kept) std::erase_if(thread, [&](const Shape& at) { return at[1] >= width; });
      EXPECT_EQ(table_of(*corner), kept);
    }
  });
  EXPECT_GT(found, 100);
}

TEST(Layout, OneBlockHoldsTheTileUnlessBlocksSplitIt) {
  for_random_samples([](const Sample& sample, std::mt19937&) {
    const Layout layout = sample.layout();
    const std::optional<Layout> own = layout.in_one_block();
    ASSERT_EQ(own.has_value(), set_of(count_through(sample.digits, B, 2)).size() == 1);
    Table first_block = table_of(layout);
    first_block.resize(layout.size(T));
    EXPECT_TRUE(!own || table_of(*own) == first_block);
  });
}

TEST(Layout, TilingPlacesAnAtomAtEachPointOfTheGrid) {
  std::mt19937 random(2);
  for (int round = 0; round < 400; ++round) {
    const Layout atom = random_sample(random, false).layout();
    const Layout grid = random_sample(random, false).layout();
    const Layout tiled = atom.tiled(grid);
    for (const Axis axis : {R, T, B}) {
      std::vector<Shape> expected;
      for (const Shape& cell : count_through(grid.digits(), axis, 2)) {
        for (const Shape& within : count_through(atom.digits(), axis, 2)) {
          expected.push_back(within + Shape{cell[0] * atom.shape()[0], cell[1] * atom.shape()[1]});
        }
      }
      ASSERT_EQ(count_through(tiled.digits(), axis, 2), expected);
    }
    ASSERT_EQ(tiled.grid_of(atom), grid) << print(atom) << print(grid);
    const std::optional<Layout> other = tiled.grid_of(grid);
    ASSERT_TRUE(!other || grid.tiled(*other) == tiled) << print(atom) << print(grid);
  }
}

TEST(Layout, RunsAreConsecutiveAndCanBeTurned) {
  for_random_samples([](const Sample& sample, std::mt19937&) {
    const Table before = table_of(sample.layout());
    for (const int dim : {0, 1}) {
      const Layout turned = sample.layout().running_along(dim);
      const Table after = table_of(turned);
      for (size_t thread = 0; thread < before.size(); ++thread)
        EXPECT_EQ(set_of(after[thread]), set_of(before[thread]));
      const Digit run = turned.run(R);
      const Shape next = run.dim == 0 ? Shape{1, 0} : Shape{0, 1};
      for (size_t i = 0; i < after[0].size(); ++i)
        EXPECT_TRUE(i % run.extent == 0 || after[0][i] == after[0][i - 1] + next);
      EXPECT_EQ(run.dim == dim && run.extent > 1, set_of(before[0]).contains(dim == 0 ? Shape{1, 0} : Shape{0, 1}));
    }
  });
}

TEST(Layout, LocalRegistersAreFoundExactlyWhenAllThreadsAgreeOnThem) {
  int found = 0;
  for_random_samples([&](const Sample& sample, std::mt19937& random) {
    const Layout tile = sample.layout();
    const Table held = table_of(tile);
    Sample shuffled = sample;
    std::shuffle(shuffled.digits.begin(), shuffled.digits.end(), random);
    const Layout narrow = tile.corner({sample.shape[0], ceil_div(sample.shape[1], 2)}).value_or(tile);
    for (const Layout& loop : {tile, shuffled.layout(), narrow, tile.select({1, 0}), tile.repeated(R, 2, 0)}) {
      const Table points = table_of(loop);
      for (const Indexing& indexing : {Indexing{{0, 1}, {0, 0}}, Indexing{{1, 0}, {0, 0}}, Indexing{{0, 1}, {0, 1}},
                                       Indexing{{0, 1}, {0, narrow.shape()[1]}}, Indexing{{0, -1}, {0, 0}}}) {
        const auto wanted = [&](size_t thread, size_t i) {
          const Shape& at = points[thread][i];
          return Shape{at[indexing.dims[0]], indexing.dims[1] < 0 ? 0 : at[indexing.dims[1]]} + indexing.offsets;
        };
        std::optional<Shape> expected = Shape();
        for (size_t i = 0; expected && i < points[0].size(); ++i) {
          const size_t holder = std::ranges::find(held[0], wanted(0, i)) - held[0].begin();
          expected->push_back(static_cast<int64_t>(holder));
          for (size_t thread = 0; expected && thread < held.size(); ++thread) {
            if (holder == held[0].size() || held[thread][holder] != wanted(thread, i)) expected.reset();
          }
        }
        EXPECT_EQ(local_registers(loop, tile, indexing), expected) << print(loop);
        found += expected ? 1 : 0;
      }
    }
  });
  EXPECT_GT(found, 1000);
}

TEST(Spread, HoldsEveryElementEquallyOften) {
  for (const Shape& shape : {Shape{8, 176}, {5, 192}, {3, 576}, {7, 100}, {1, 229}, {1, 1}}) {
    for (const int64_t threads : {1, 48, 96, 128}) {
      for (const auto& [inner, run, blocks] : {std::tuple(1, 1, 1), {1, 4, 1}, {1, 4, 3}, {0, 1, 1}}) {
        const Layout layout = spread(shape, {inner, 1 - inner}, run, threads, blocks);
        SCOPED_TRACE(print(layout));
        EXPECT_EQ(layout.size(T), threads);
        EXPECT_EQ(layout.size(B), blocks);
        EXPECT_TRUE(run == 1 || (layout.run(R).dim == inner && layout.run(R).extent % run == 0));
        const std::map<Shape, int> counts = holders(layout);
        EXPECT_EQ(std::ssize(counts), element_count(shape));
        EXPECT_TRUE(
            std::ranges::all_of(counts, [&](const auto& count) { return count.second == counts.begin()->second; }));
      }
    }
  }
}

TEST(Spread, PadsOnlyWhereTheCountsForceIt) {
  for (const int64_t width : {176, 192, 576}) EXPECT_EQ(spread({64, width}, {1, 0}, 8, 128).size(R), 64 * width / 128);
  EXPECT_EQ(spread({64, 100}, {1, 0}, 1, 128).size(R), 50);
  const Layout padded = spread({100}, {0}, 1, 64);
  EXPECT_EQ(padded.padded_extent(0), 128);
  EXPECT_EQ(padded.coordinates(T, int64_t{1}), Shape{1});
}

TEST(SwizzledSlabs, GiveEachElementItsOwnCell) {
  for (const int64_t bytes : {1, 2, 4, 8}) {
    for (const Shape& shape : {Shape{16, 176}, {8, 192}, {8, 576}, {24, 100}, {12, 64}, {64, 32}}) {
      for (const int inner : {0, 1}) {
        const Layout layout = swizzled_slabs(shape, {inner, 1 - inner}, bytes);
        std::vector<bool> taken(element_count(shape), false);
        for (const Shape& at : count_through(Layout::row_major(shape).digits(), O, 2))
          taken.at(layout.index(O, at)) = true;
        EXPECT_EQ(layout.size(O), element_count(shape));
        EXPECT_EQ(std::ranges::count(taken, false), 0) << print(layout);
      }
    }
  }
}

TEST(SwizzledSlabs, SwizzleAddressesAsTheCopyEngineDoes) {
  for (const int64_t row_bytes : {32, 64, 128}) {
    const Shape shape = {32, row_bytes / 2};
    const Layout layout = swizzled_slabs(shape, {1, 0}, 2);
    int64_t plain = 0;
    for (const Shape& at : count_through(Layout::row_major(shape).digits(), O, 2)) {
      EXPECT_EQ(layout.index(O, at) * 2, plain ^ ((plain >> 7) % (row_bytes / 16) << 4));
      plain += 2;
    }
  }
}

// The passes that 32 banks of 4 bytes need for accesses of `bytes` at these elements.
size_t passes(const Layout& memory, int64_t element_bytes, const std::vector<Shape>& elements, int64_t bytes) {
  std::array<std::set<int64_t>, 32> banks;
  for (const Shape& element : elements) {
    const int64_t first = memory.index(O, element) * element_bytes / 4;
    for (int64_t word = first; word < first + bytes / 4; ++word) banks[word % 32].insert(word);
  }
  return std::ranges::max(banks, {}, [](const auto& words) { return words.size(); }).size();
}

TEST(BankConflicts, MatrixMovesHaveNone) {
  for (const int64_t width : {16, 32, 64, 96, 128, 176, 192, 576}) {
    const Layout memory = swizzled_slabs({16, width}, {1, 0}, 2);
    for (int64_t column = 0; column < width; column += 8) {
      std::vector<Shape> rows;
      for (int64_t row = 8; row < 16; ++row) rows.push_back({row, column});
      EXPECT_EQ(passes(memory, 2, rows, 16), 1U) << width;
      EXPECT_EQ(passes(Layout::row_major({16, 576}), 2, rows, 16), 8U);
    }
  }
}

TEST(BankConflicts, NorDoVectorCopiesOrAnAccumulatorsPairs) {
  const auto first_lanes = [](const Layout& fragment, size_t count) {
    std::vector<Shape> elements = count_through(fragment.digits(), T, 2);
    elements.resize(count);
    return elements;
  };
  const Layout accumulator = gpu_target("sm_80").matrix_instructions[0].c;
  for (const int64_t width : {16, 32, 64, 96, 128, 176, 192, 576}) {
    const Layout memory = swizzled_slabs({64, width}, {1, 0}, 2);
    EXPECT_EQ(passes(memory, 2, first_lanes(spread({64, width}, {1, 0}, 8, 128), 8), 16), 1U) << width;
    EXPECT_EQ(passes(memory, 2, first_lanes(accumulator, 32), 4), 1U) << width;
  }
}

}  // namespace
}  // namespace tile
