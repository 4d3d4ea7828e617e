#include "report.hpp"

#include <unistd.h>

#include <array>
#include <cinttypes>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

// So that a sanitizer's finding prints the reproduction too.
#pragma GCC visibility push(default)
extern "C" const char* __asan_default_options() { return "abort_on_error=1"; }
extern "C" const char* __ubsan_default_options() { return "abort_on_error=1:print_stacktrace=1"; }
extern "C" const char* __tsan_default_options() { return "abort_on_error=1:halt_on_error=1"; }
#pragma GCC visibility pop

namespace simulation {
namespace {

std::array<char, 512> reproduction{};

[[noreturn]] void die(int /*signal*/) {
  const ssize_t written = write(STDERR_FILENO, reproduction.data(), strlen(reproduction.data()));
  std::_Exit(written < 0 ? 2 : 1);
}

[[maybe_unused]] const bool are_crashes_caught = [] {
  for (const int signal : {SIGABRT, SIGSEGV, SIGFPE, SIGILL}) {
    struct sigaction before{};
    sigaction(signal, nullptr, &before);
    if (before.sa_handler == SIG_DFL) std::signal(signal, die);  // or a sanitizer has it
  }
  return true;
}();

}  // namespace

void fail(const char* fault, std::source_location where) {
  std::fflush(stdout);
  std::fprintf(stderr, "FAILED: %s (%s:%u)\n", fault, where.file_name(), where.line());
  die(0);
}

void set_reproduction(const char* program, std::uint64_t seed, std::uint32_t threads) {
  std::snprintf(reproduction.data(), reproduction.size(),
                "repeat it with: %s --seed %" PRIu64 " --operations 1 --threads %u --trace\n",
                program, seed, threads);
}

void Counts::operator+=(const Counts& other) noexcept {
#define X(name) name += other.name;
  SIMULATION_CASES(X)
#undef X
}

bool Counts::print(bool is_threaded) const {
  bool is_complete = true;
  const auto line = [&](const char* name, const std::uint64_t& count) {
    if (is_threaded && &count >= &pruned_with_copies) return;
    std::printf("%-24s %12" PRIu64 "%s\n", name, count, count == 0 ? "  never came up" : "");
    is_complete &= count > 0;
  };
#define X(name) line(#name, name);
  SIMULATION_CASES(X)
#undef X
  return is_complete;
}

}  // namespace simulation
