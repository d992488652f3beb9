#include "kernels/gemm_config.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "support/error.h"

namespace tile {
namespace {

struct Field {
  std::string_view name;
  int GemmConfig::* member;
  int least;
};

struct Flag {
  std::string_view name;
  bool GemmConfig::* member;
};

constexpr auto kFlags = std::to_array<Flag>({{"swapped", &GemmConfig::swapped}, {"in_pieces", &GemmConfig::in_pieces}});
constexpr auto kFields = std::to_array<Field>({{"tile_m", &GemmConfig::tile_m, 1},
                                               {"tile_n", &GemmConfig::tile_n, 1},
                                               {"tile_k", &GemmConfig::tile_k, 1},
                                               {"stages", &GemmConfig::stages, 1},
                                               {"threads", &GemmConfig::threads, 1},
                                               {"blocks_per_unit", &GemmConfig::blocks_per_unit, 1},
                                               {"cluster_m", &GemmConfig::cluster_m, 1},
                                               {"cluster_n", &GemmConfig::cluster_n, 1},
                                               {"sharers", &GemmConfig::sharers, 0}});
constexpr int kLargestField = 4096;

void set_field(GemmConfig& config, std::string_view setting) {
  const size_t equals = std::min(setting.find('='), setting.size());
  const std::string_view name = setting.substr(0, equals);
  const std::string_view digits = setting.substr(std::min(equals + 1, setting.size()));
  int value = -1;
  const char* const end = std::from_chars(digits.begin(), digits.end(), value).ptr;
  const auto* const field = std::ranges::find(kFields, name, &Field::name);
  const auto* const flag = std::ranges::find(kFlags, name, &Flag::name);
  if (field == kFields.end() && flag == kFlags.end()) fail("a GEMM configuration has no field '{}'", name);
  const int least = flag != kFlags.end() ? 0 : field->least;
  if (end != digits.end() || value < least || value > kLargestField) {
    fail("{} must be a whole number from {} to {}, not '{}'", name, least, kLargestField, digits);
  }
  if (flag != kFlags.end()) {
    config.*flag->member = value != 0;
  } else {
    config.*field->member = value;
  }
}

}  // namespace

std::string to_string(const GemmConfig& config) {
  std::string text;
  for (const Field& field : kFields) text += format("{}={} ", field.name, config.*field.member);
  for (const Flag& flag : kFlags) text += format("{}={:d} ", flag.name, config.*flag.member);
  text.pop_back();
  return text;
}

GemmConfig parse_gemm_config(std::string_view text) {
  GemmConfig config;
  while (!text.empty()) {
    const size_t length = std::min(text.find(' '), text.size());
    if (length != 0) set_field(config, text.substr(0, length));
    text.remove_prefix(std::min(length + 1, text.size()));
  }
  return config;
}

GemmConfig choose_gemm_config(const GemmProblem& problem, const Target& target) {
  return target.is_sequential() ? choose_host_gemm_config(problem, target) : choose_gpu_gemm_config(problem, target);
}

std::vector<GemmConfig> gemm_candidates(const GemmProblem& problem, const Target& target) {
  constexpr size_t kMostCandidates = 8;
  const auto rank = target.is_sequential() ? rank_host_gemm_configs : rank_gpu_gemm_configs;
  std::vector candidates = {choose_gemm_config(problem, target)};
  for (const GemmConfig& config : rank(problem, target)) {
    if (candidates.size() < kMostCandidates && !std::ranges::contains(candidates, config)) candidates.push_back(config);
  }
  return candidates;
}

}  // namespace tile
