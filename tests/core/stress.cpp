// What Python cannot provoke: allocations that fail in the middle of a call, and threads that are
// inside the library at the same time. Linked with --wrap=realloc.
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <new>
#include <random>
#include <thread>
#include <vector>

#include "kvcore/error.hpp"
#include "kvcore/manager.hpp"

namespace {

thread_local int allocations_left = -1;  // negative: none fails

bool runs_out() {
  return allocations_left == 0 || (allocations_left > 0 && --allocations_left == 0);
}

}  // namespace

extern "C" void* __real_realloc(void* memory, std::size_t size);
extern "C" void* __wrap_realloc(void* memory, std::size_t size) {
  return runs_out() ? nullptr : __real_realloc(memory, size);
}
void* operator new(std::size_t size) {
  if (void* memory = runs_out() ? nullptr : std::malloc(size)) return memory;
  throw std::bad_alloc();
}
void* operator new(std::size_t size, const std::nothrow_t&) noexcept {
  return runs_out() ? nullptr : std::malloc(size);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }

namespace {

using namespace kvcore;

void expect(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "FAILED: %s\n", fault);
  std::abort();
}

// Makes random calls on a manager, with sequences and steps of its own.
class Caller {
 public:
  Caller(BlockManager& manager, unsigned seed) : manager_(manager), random_(seed) {
    for (int i = 0; i < 2; ++i) steps_.push_back(manager.step());
    seqs_.reserve(kMostSequences + 1);
  }
  ~Caller() {
    for (const StepId step : steps_) manager_.discard(step);
    for (const SequenceId seq : seqs_) manager_.discard(seq);
    for (const Transfer& transfer : transfers_) manager_.discard(transfer.id);
  }

  std::uint32_t below(std::size_t bound) { return static_cast<std::uint32_t>(random_() % bound); }

  // The next call, which itself allocates nothing outside the library.
  std::function<void()> draw() {
    std::vector<Token> tokens(1 + below(14));
    for (Token& token : tokens) token = below(6) == 0 ? 1 : 0;
    if (seqs_.size() < 2) return [=, this] { seqs_.push_back(manager_.admit(tokens)); };
    const std::uint32_t which = below(seqs_.size());
    const SequenceId seq = seqs_[which];
    const StepId step = steps_[below(steps_.size())];
    const Progress now = manager_.progress(seq);
    const auto count = static_cast<std::int32_t>(below(3) == 0 ? below(4) : now.pending);
    const std::uint32_t length = 1 + below(now.length);
    const std::vector<Token> sampled(manager_.shape(step).rows, 0);
    if (!manager_.options().tiers.empty() && below(3) == 0) return draw_move(seq, tokens);
    if (manager_.options().pin_budget > 0 && below(6) == 0) return draw_steering(tokens);
    switch (seqs_.size() == kMostSequences ? 0 : below(20)) {
      case 0:
        return [=, this] {
          manager_.release(seq);
          seqs_.erase(seqs_.begin() + which);
        };
      case 1:
      case 2:
        return [=, this] { seqs_.push_back(manager_.admit(tokens)); };
      case 3:
        return [=, this] { seqs_.push_back(manager_.fork(seq)); };
      case 4:
        return [=, this] { manager_.append(seq, Tokens(tokens).first(1)); };
      case 5:
      case 6:
        return [=, this] { manager_.truncate(seq, length); };
      case 7:
        return [=, this] { manager_.resume(seq); };
      case 8:
        return [=, this] { static_cast<void>(manager_.reserve(seq, length + 4, seqs_)); };
      case 9:
        return [=, this] { manager_.reclaim(length % 3, seqs_); };
      case 10:
        return [=, this] { manager_.abort(step); };
      case 14: {
        if (manager_.options().groups.size() > 1)
          return [this] { static_cast<void>(manager_.compact()); };
        std::vector<std::int32_t> keep;
        for (std::int32_t i = 0; i < static_cast<std::int32_t>(now.computed); ++i) {
          if (i == 0 || below(4) > 0) keep.push_back(i);
        }
        return [=, this] { static_cast<void>(manager_.prune(seq, keep, false, seqs_)); };
      }
      case 11:
      case 12:
      case 13:
        return [=, this] { manager_.commit(step, {sampled.data(), sampled.size(), 1, true}); };
      default:
        return [=, this] { static_cast<void>(manager_.add(step, {&seq, 1}, {&count, 1}, seqs_)); };
    }
  }

  std::function<void()> draw_move(SequenceId seq, const std::vector<Token>& tokens) {
    std::vector<RunHandle> runs;
    for (const RunInfo& run : manager_.runs(below(3), 3)) runs.push_back(run.handle);
    const std::uint32_t choice = below(2);
    switch (below(12)) {
      case 0:
        return [=, this] { manager_.demote(runs, 1 + choice); };
      case 1:
        return [=, this] { manager_.promote(runs, choice); };
      case 2:
        return [=, this] { manager_.replicate(runs, choice % manager_.options().domains); };
      case 3:
        return [=, this] { manager_.prefetch(tokens); };
      case 4:
      case 5:
      case 6:
        return [=, this] { static_cast<void>(manager_.load(seq, kMaxCount, seqs_)); };
      default:
        break;
    }
    for (Transfer& transfer : manager_.transfers()) transfers_.push_back(std::move(transfer));
    return [=, this, fails = below(8) == 0] {
      if (transfers_.empty()) return;
      const auto half = static_cast<std::uint32_t>(transfers_.back().source.blocks.size() / 2);
      manager_.finish(transfers_.back().id, fails ? half : kAny);
      transfers_.pop_back();
    };
  }

  std::function<void()> draw_steering(const std::vector<Token>& tokens) {
    const Claim claim{below(3) * 50, below(2) == 0 ? kForever : below(20)};
    const AdmitOptions options{
        .scope = {.salt = {below(2) == 0 ? Label::Type::kAbsent : Label::Type::kText, ""}},
        .retention = Retention{.ranges = {{0, below(8), claim}}},
        .kind = "a name too long to be stored in place"};
    const std::uint32_t size = manager_.options().num_blocks - below(4);
    switch (below(9)) {
      case 8:
        return [this] {
          if (manager_.options().events > 0) static_cast<void>(manager_.snapshot());
        };
      case 0:
        return [=, this] { static_cast<void>(manager_.pin(tokens, {}, 5)); };
      case 1:
        return [=, this] { static_cast<void>(manager_.resize(size, seqs_)); };
      case 2:
        if (tokens.size() >= manager_.options().block_size)
          return [=, this] { manager_.drop(tokens); };
        return [=, this] { manager_.drop({Label::Type::kText, ""}, {}); };
      default:
        return [=, this] {
          if (seqs_.size() < kMostSequences) seqs_.push_back(manager_.admit(tokens, options));
        };
    }
  }

  // All that a caller can see.
  std::vector<std::uint64_t> observe() {
    const Stats stats = manager_.stats();
    std::vector<std::uint64_t> seen{stats.free, stats.cached, stats.sequences, stats.admitted,
                                    stats.transfers};
    for (const StepId step : steps_) seen.push_back(manager_.shape(step).tokens);
    for (const SequenceId seq : seqs_) {
      const Progress now = manager_.progress(seq);
      seen.insert(seen.end(), {now.length, now.computed, now.scheduled, now.loading});
      for (std::uint32_t group = 0; group < manager_.options().groups.size(); ++group) {
        for (const BlockId block : manager_.block_table(seq, group))
          seen.push_back(std::uint32_t(block));
      }
    }
    return seen;
  }

 private:
  static constexpr std::size_t kMostSequences = 6;
  BlockManager& manager_;
  std::mt19937 random_;
  std::vector<StepId> steps_;
  std::vector<SequenceId> seqs_;
  std::vector<Transfer> transfers_;
};

ManagerOptions with_tiers(ManagerOptions options, std::uint32_t domains) {
  options.tiers = {{.name = "host", .size = 24, .codecs = {{"int8", 1}, {"none", 2}}},
                   {.name = "disk", .size = 20, .persistent = true}};
  options.domains = domains;
  options.replica_budget = 4;
  return options;
}

ManagerOptions with_groups(ManagerOptions options, unsigned variant) {
  const GroupOptions window{
      .kind = GroupKind::kWindow, .size = 2, .window = 3, .sinks = variant % 2};
  const GroupOptions state{
      .kind = GroupKind::kRecurrent, .size = 4, .checkpoint = 2 * options.block_size};
  const std::vector<std::vector<GroupOptions>> mixes{
      {{}, window}, {state, {}}, {window, state}, {{}, window, {}}, {window, {}, state}};
  options.groups = mixes[variant / 2 % mixes.size()];
  if (variant / 2 % mixes.size() == 2) options.history = 4;
  options.num_blocks = 48;
  options.domains = 1;
  return options;
}

void a_call_that_runs_out_of_memory_changes_nothing() {
  int failures = 0;
  for (unsigned seed = 0; seed < 1200; ++seed) {
    int now = 0;
    ManagerOptions plain{
        .num_blocks = 16, .block_size = 1 + (seed % 4), .clock = [&now] { return now; }};
    if (seed % 5 > 0) {
      plain.eviction = static_cast<Eviction>((seed % 5) - 1);
      plain.pin_budget = 3;
      plain.events = seed < 600 ? seed % 2 * 1000 : 0;
      plain.quota = seed % 7 < 3 ? 0.4 : 1;
    }
    const ManagerOptions options = seed % 3 == 0 ? plain : with_tiers(plain, seed % 3);
    BlockManager manager(seed < 600 ? options : with_groups(options, seed / 7));
    Caller caller(manager, seed);
    for (; now < 400; ++now) {
      const auto call = caller.draw();
      const auto before = caller.observe();
      allocations_left =
          caller.below(2) == 0 ? -1 : static_cast<int>(1 + caller.below(8 + (seed % 3 * 16)));
      bool threw = true;
      try {
        call();
        threw = false;
      } catch (const std::bad_alloc&) {
        ++failures;
      } catch (const Error& error) {
        expect(error.kind() == ErrorKind::kState || error.kind() == ErrorKind::kCapacity,
               error.what());
      }
      allocations_left = -1;
      manager.check();
      expect(!threw || caller.observe() == before, "a call threw and changed something");
    }
  }
  expect(failures > 1000, "too few allocations failed to prove anything");
}

void threads_share_a_manager(const ManagerOptions& options) {
  BlockManager manager(options);
  std::vector<std::thread> threads;
  for (unsigned seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&manager, seed] {
      for (unsigned round = 0; round < 50; ++round) {
        Caller caller(manager, (100 * seed) + round);
        for (int i = 0; i < 200; ++i) {
          try {
            caller.draw()();
          } catch (const Error& error) {
            expect(error.kind() != ErrorKind::kHandle, error.what());
          }
        }
        manager.check();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  while (manager.stats().transfers > 0) {
    for (const Transfer& transfer : manager.transfers()) manager.finish(transfer.id);
  }
  expect(manager.available() == options.num_blocks, "blocks leaked");
}

}  // namespace

int main() {
  a_call_that_runs_out_of_memory_changes_nothing();
  const ManagerOptions plain{.num_blocks = 48, .block_size = 2};
  threads_share_a_manager(plain);
  threads_share_a_manager(with_tiers(plain, 2));
  threads_share_a_manager(with_groups(with_tiers(plain, 1), 9));
  std::puts("stress: ok");
}
