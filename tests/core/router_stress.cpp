// The router's index without Python: allocations that fail in the middle of an event, and threads
// that are inside it at the same time.
#include <cstdio>
#include <cstdlib>
#include <new>
#include <random>
#include <thread>
#include <vector>

#include "kvcore/manager.hpp"
#include "kvcore/router.hpp"

namespace {

thread_local int allocations_left = -1;  // negative: none fails

[[gnu::noinline]] void* allocate(std::size_t size, std::size_t alignment) {
  if (allocations_left == 0 || (allocations_left > 0 && --allocations_left == 0)) {
    throw std::bad_alloc();
  }
  return std::aligned_alloc(alignment, (size + alignment) / alignment * alignment);
}

}  // namespace

void* operator new(std::size_t size) { return allocate(size, alignof(std::max_align_t)); }
void* operator new(std::size_t size, std::align_val_t alignment) {
  return allocate(size, static_cast<std::size_t>(alignment));
}
void* operator new(std::size_t size, const std::nothrow_t&) noexcept { return std::malloc(size); }
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::align_val_t) noexcept {
  std::free(memory);
}

namespace {

using namespace kvcore;

constexpr std::uint32_t kBlockSize = 2;

void expect(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "FAILED: %s\n", fault);
  std::abort();
}

std::size_t tokens_on(const RouterIndex& index, RouterIndex::WorkerId worker, Tokens prompt) {
  std::size_t tokens = 0;
  for (const RouterIndex::Overlap& overlap : index.overlaps(prompt)) {
    if (overlap.worker == worker) tokens += std::size_t{overlap.blocks} * kBlockSize;
  }
  return tokens;
}

// Serves random prompts on a manager of its own, whose hits the index must foretell.
void serve(RouterIndex& index, RouterIndex::WorkerId worker) {
  BlockManager manager({.num_blocks = 64, .block_size = kBlockSize, .events = 1000});
  const StepId step = manager.step();
  std::mt19937 random(static_cast<unsigned>(worker));
  int failures = 0;
  for (int turn = 0; turn < 5000; ++turn) {
    std::vector<Token> prompt(1 + (kBlockSize * (random() % 20)));
    for (Token& token : prompt) token = random() % 12 == 0;
    const SequenceId seq = manager.admit(prompt);
    const std::uint32_t hit = manager.progress(seq).computed;
    expect(tokens_on(index, worker, prompt) == hit, "the index and the manager disagree");
    const auto count = static_cast<std::int32_t>(prompt.size() - hit);
    expect(manager.add(step, {&seq, 1}, {&count, 1}) == 0, "the prompt does not fit");
    manager.commit(step);
    manager.release(seq);

    const std::vector<CacheEvent> events = manager.events();
    try {
      allocations_left = static_cast<int>(1 + (random() % 60));
      expect(index.apply(worker, events) == 0, "an event could not be placed");
      allocations_left = -1;
    } catch (const std::bad_alloc&) {
      allocations_left = -1;
      ++failures;
      expect(tokens_on(index, worker, prompt) == 0, "a worker outlived its lost events");
      index.check();
      index.apply(worker, manager.snapshot());
    }
  }
  expect(failures > 100, "too few allocations failed");
  index.remove_worker(worker);
}

}  // namespace

int main() {
  RouterIndex index(kBlockSize);
  std::vector<std::thread> threads;
  for (unsigned worker = 0; worker < 4; ++worker) {
    threads.emplace_back([&index, worker] { serve(index, worker); });
  }
  for (std::thread& thread : threads) thread.join();
  index.check();
  expect(index.stats().runs == 0, "runs leaked");
  std::puts("router_stress: ok");
}
