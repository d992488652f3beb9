#include "ops/gemm_tuning.h"

#include <ATen/ops/arange.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <ranges>

#include "kernels/gemm_config.h"
#include "kernels/gemm_operands.h"
#include "ops/executor.h"
#include "ops/gemm.h"
#include "ops/launch.h"
#include "runtime/disk_cache.h"
#include "runtime/once_map.h"
#include "runtime/replay.h"

namespace tile {
namespace {

// A model's weights do not stay in the cache, so calls rotate over more memory than that holds.
constexpr int64_t kRotatedBytes = int64_t{128} << 20;
constexpr int64_t kRotatedHostBytes = int64_t{16} << 20;
constexpr int64_t kMostCalls = 64;
constexpr int kRounds = 5;
// A smaller lead over the cost model's choice may be noise.
constexpr double kClearLead = 0.98;

struct Winner {
  std::mutex mutex;
  std::optional<GemmConfig> config;
};

OnceMap<std::string, Winner> winners;

Winner& winner_for(const std::string& key) {
  return winners.get(key, [&] {
    auto winner = std::make_unique<Winner>();
    if (const auto entry = read_cache_entry(key)) winner->config = parse_gemm_config(entry->at(0));
    return winner;
  });
}

std::optional<GemmConfig> known_winner(const GemmProblem& problem, const Target& target) {
  Winner& winner = winner_for(tuning_key(problem, target));
  const std::scoped_lock lock(winner.mutex);
  return winner.config;
}

// The same product of dense, aligned matrices.
GemmProblem stand_in(GemmProblem problem) {
  const auto make_dense = [](Matrices& matrices, int64_t rows, int64_t columns) {
    const bool by_columns = is_column_major(matrices);
    const int64_t pitch = round_up(std::max<int64_t>(by_columns ? rows : columns, 1), 8);
    matrices = {matrices.scalar, pitch * (by_columns ? columns : rows), by_columns ? 1 : pitch, by_columns ? pitch : 1};
  };
  make_dense(problem.a, problem.m, problem.k);
  make_dense(problem.b, problem.k, problem.n);
  make_dense(problem.c, problem.m, problem.n);
  problem.bias.reset();
  return problem;
}

// Of a, b and c, for each call in turn.
class Operands {
 public:
  Operands(const GemmProblem& problem, c10::Device place) {
    const std::array operands = {problem.a, problem.b, problem.c};
    int64_t bytes = 0;
    for (const Matrices& each : operands) bytes += problem.batch * each.batch_stride * byte_size(each.scalar);
    const int64_t calls =
        std::clamp<int64_t>((place.is_cpu() ? kRotatedHostBytes : kRotatedBytes) / bytes, 1, kMostCalls);
    for (const Matrices& each : operands) {
      // Zeros would draw less power, and random numbers would move the caller's generator.
      constexpr int64_t kPeriod = 4096;
      const at::Tensor wave =
          at::arange(kPeriod, at::device(place).dtype(at::kFloat)).sin_().to(dtype_for(each.scalar));
      memory_.push_back(
          wave.repeat({calls, ceil_div(std::max<int64_t>(problem.batch * each.batch_stride, 1), kPeriod)}));
    }
    for (int64_t call = 0; call < calls; ++call) {
      for (const at::Tensor& each : memory_) addresses_.push_back(each[call].mutable_data_ptr());
    }
  }

  size_t calls() const { return addresses_.size() / memory_.size(); }
  std::span<void* const> all() const { return addresses_; }
  std::span<void* const> of(size_t call) const { return all().subspan(call * memory_.size(), memory_.size()); }

 private:
  std::vector<at::Tensor> memory_;
  std::vector<void*> addresses_;
};

struct Trial {
  GemmConfig config;
  std::unique_ptr<Launch> launch;
  std::unique_ptr<Replay> replay;  // keeps the host's speed out of a GPU's times
  std::vector<double> seconds;

  void measure(const Operands& operands, c10::Device place) {
    const c10::DataPtr workspace = allocate_bytes(replay != nullptr ? replay->workspace_bytes() : 0, place);
    const auto wait = [&] {
      if (!place.is_cpu()) c10::impl::getDeviceGuardImpl(place.type())->getStream(place).synchronize();
      return std::chrono::steady_clock::now();
    };
    const auto start = wait();
    if (replay == nullptr || !replay->run(operands.all(), workspace.get(), current_stream(place))) {
      for (size_t call = 0; call < operands.calls(); ++call) run_on(place, *launch, operands.of(call));
    }
    seconds.push_back(std::chrono::duration<double>(wait() - start).count());
  }

  double median() const {
    std::vector<double> sorted = seconds;
    std::ranges::sort(sorted);
    return sorted[sorted.size() / 2];
  }
};

std::vector<Trial> compile_candidates(const GemmProblem& problem, Device& device) {
  const auto compile = [&](const GemmConfig& config) {
    const GemmProgram gemm = build_gemm(problem, config, device.target());
    return Trial{config, device.compile(gemm.program).bind(gemm.scalars)};
  };
  std::vector<std::future<Trial>> pending;
  for (const GemmConfig& config : gemm_candidates(problem, device.target()))
    pending.push_back(std::async(std::launch::async, compile, config));
  return pending | std::views::transform(&std::future<Trial>::get) | std::ranges::to<std::vector>();
}

}  // namespace

std::string tuning_key(const GemmProblem& p, const Target& target) {
  return cache_key(
      {format("fastest gemm on {} with {} units: {} {} {} {}, {} {}, {} {} {}, {} {}", target.name, target.units,
              p.batch, p.m, p.n, p.k, name_of(p.a.scalar), name_of(p.c.scalar), is_column_major(p.a),
              is_column_major(p.b), is_column_major(p.c), p.width_unit, static_cast<int>(p.activation))});
}

bool needs_tuning(const GemmProblem& problem, c10::Device place) {
  const Device& device = device_for(place);
  return &device != current_simulation() && !known_winner(problem, device.target());
}

void tune_gemm(const GemmProblem& problem, c10::Device place) {
  Device& device = device_for(place);
  const GemmProblem plain = stand_in(problem);
  std::vector<Trial> trials = compile_candidates(plain, device);
  const Operands operands(plain, place);
  for (Trial& trial : trials)
    trial.replay = make_replay(std::vector<const Launch*>(operands.calls(), trial.launch.get()));
  // In turns, since a hot chip slows down.
  for (int round = 0; round < kRounds; ++round) {
    for (Trial& trial : trials) trial.measure(operands, place);
  }
  const Trial& fastest = *std::ranges::min_element(trials, {}, &Trial::median);
  const GemmConfig& config = (fastest.median() < kClearLead * trials[0].median() ? fastest : trials[0]).config;

  const std::string key = tuning_key(problem, device.target());
  write_cache_entry(key, {to_string(config)});
  Winner& winner = winner_for(key);
  const std::scoped_lock lock(winner.mutex);
  winner.config = config;
}

GemmConfig tuned_gemm_config(const GemmProblem& problem, const Target& target) {
  const std::optional<GemmConfig> winner = known_winner(problem, target);
  return winner ? *winner : gemm_config_for(problem, target);
}

}  // namespace tile
