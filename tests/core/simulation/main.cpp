// A seeded simulation of the manager with all its features, failing transfers and failing
// allocations. It runs episodes, each with a manager of its own, from seed `--seed` upwards.
#include <atomic>
#include <charconv>
#include <cinttypes>
#include <cstdio>
#include <string_view>
#include <thread>

#include "containers/chunks.hpp"
#include "engine.hpp"
#include "heap.hpp"

namespace simulation {
namespace {

constexpr std::uint64_t kEnoughForEveryCase = 200'000;  // operations

struct Arguments {
  std::uint64_t seed = 0;
  std::uint64_t operations = 1'000'000;  // at least; an episode is never cut short
  std::uint64_t threads = 1;             // on one manager; several are not repeatable
  bool trace = false;                    // print every call, and audit after each action
  bool record =
      false;  // fail no allocation, and print a digest of each episode to compare builds by
};

bool parse(std::span<char*> words, Arguments& arguments) {
  for (auto word = words.begin(); word != words.end(); ++word) {
    const std::string_view name = *word;
    std::uint64_t* const number = name == "--seed"         ? &arguments.seed
                                  : name == "--operations" ? &arguments.operations
                                  : name == "--threads"    ? &arguments.threads
                                                           : nullptr;
    if (name == "--trace" || name == "--record") {
      (name == "--trace" ? arguments.trace : arguments.record) = true;
      continue;
    }
    if (number == nullptr || ++word == words.end()) return false;
    const std::string_view text = *word;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), *number);
    if (error != std::errc() || end != text.end()) return false;
  }
  return arguments.threads >= 1 && arguments.threads <= 64;
}

// Returns the allocations that other threads have made and not freed.
std::int64_t run_episode(std::uint64_t seed, const Arguments& arguments, Counts& counts) {
  // Without a Heap, every allocation of a Buffer can fail.
  kvcore::chunks::most = Random(mix(seed, 1)).one_of({0U, 0U, 1U, 3U, 1000U});
  World world(seed, arguments.threads > 1);
  world.is_recorded = arguments.record;
  if (arguments.record) world.shortage_one_in = 0;
  // The threads share them, so that a run tries as many configurations as it does with one.
  const std::uint64_t operations =
      world.random.one_of({200U, 1000U, 1000U, 4000U}) / arguments.threads;
  std::vector<std::unique_ptr<Engine>> engines;
  while (engines.size() < arguments.threads)
    engines.push_back(std::make_unique<Engine>(world, world.random.next(), arguments.trace));

  struct Tally {  // it outlasts the thread's own function, whose storage the thread frees
    ~Tally() { *sum += live_allocations(); }
    std::atomic<std::int64_t>* sum;
  };
  std::atomic<std::int64_t> elsewhere = 0;
  std::vector<std::thread> threads;
  for (const auto& engine : std::span(engines).subspan(1)) {
    threads.emplace_back([&elsewhere, &engine, operations] {
      thread_local const Tally tally{&elsewhere};
      engine->run(operations);
    });
  }
  engines[0]->run(operations);
  for (std::thread& thread : threads) thread.join();
  engines[0]->verify_nothing_leaks();
  if (arguments.record) std::printf("%" PRIu64 " %016" PRIx64 "\n", seed, engines[0]->digest());
  for (const auto& engine : engines) counts += engine->counts;
  counts.heap_chunks += kvcore::chunks::taken.exchange(0);
  return elsewhere;
}

}  // namespace
}  // namespace simulation

int main(int count, char** words) {
  using namespace simulation;
  Arguments arguments;
  if (!parse({words + 1, words + count}, arguments)) {
    std::fprintf(stderr,
                 "usage: %s [--seed N] [--operations N] [--threads 1..64] [--trace] [--record]\n",
                 words[0]);
    return 2;
  }
  if (arguments.record) std::puts("seed digest");  // first, since it allocates
  Counts counts;
  std::uint64_t seed = arguments.seed;
  for (; counts.operations < arguments.operations; ++seed) {
    set_reproduction(words[0], seed, static_cast<std::uint32_t>(arguments.threads));
    try {
      const std::int64_t before = live_allocations();
      const std::int64_t elsewhere = run_episode(seed, arguments, counts);
      expect(live_allocations() + elsewhere == before, "memory has leaked");
    } catch (const std::exception& error) {
      fail(error.what());
    }
  }
  const bool is_complete = counts.print(arguments.threads > 1);
  std::printf("%-24s %12s\n", "episodes", std::to_string(seed - arguments.seed).c_str());
  if (is_complete || arguments.record || arguments.operations < kEnoughForEveryCase) return 0;
  std::fputs("FAILED: a hard case never came up\n", stderr);
  return 1;
}
