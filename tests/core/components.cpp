// The heap, the pool, the table and the allocation plan, each without a manager.
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <source_location>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "manager/allocation_plan.hpp"
#include "manager/check.hpp"

namespace kvcore {
namespace {

constexpr std::uint32_t kSize = 2;  // tokens in a block
using Ids = std::vector<BlockId>;

void expect(bool is_true, std::source_location where = std::source_location::current()) {
  if (is_true) return;
  std::fprintf(stderr, "FAILED: %s:%u\n", where.file_name(), where.line());
  std::abort();
}

Ids ids_of(Blocks blocks) { return {blocks.begin(), blocks.end()}; }

// Each of its tokens is `token`, so two with different tokens share nothing.
struct Text {
  Text(Token token, std::uint32_t blocks) : tokens((blocks * kSize) + 1, token) {}
  [[nodiscard]] Key key() const { return {tokens.data(), marks}; }

  std::vector<Token> tokens;
  Marks marks;
};

Ids allocate(BlockPool& pool, std::uint32_t count) {
  Ids blocks(count);
  pool.allocate({count}, blocks.data());
  return blocks;
}

// A table with new blocks, of which the first `published` are in the tree.
BlockTable compute(BlockPool& pool, const Text& text, std::uint32_t published) {
  const auto blocks = static_cast<std::uint32_t>(text.tokens.size() / kSize);
  BlockTable table(0, 0);
  table.reserve(blocks);
  table.extend(allocate(pool, blocks));
  table.publish(pool.tree(), text.key(), published, {}, kRoot);
  return table;
}

void cache(BlockPool& pool, const Text& text) {
  compute(pool, text, static_cast<std::uint32_t>(text.tokens.size() / kSize)).release(pool);
}

Tree::Found find(const BlockPool& pool, const Text& text, const Want& want = {}) {
  return pool.find_hit(text.key(), text.tokens.size(), kMaxCount, want);
}

void check(const BlockPool& pool, std::initializer_list<const BlockTable*> tables = {}) {
  check_pool(pool, [&](const VisitTable& visit) {
    for (const BlockTable* table : tables) visit(*table);
  });
}

// A buffer in a heap, whose items count up from `first`.
struct Counting {
  Buffer<Token> items;
  Token first = 0;

  void add(std::uint32_t count) {
    const Token next = first + static_cast<Token>(items.size());
    Token* const added = items.extend(count);
    std::iota(added, added + count, next);
  }
  [[nodiscard]] bool is_whole() const {
    Token next = first;
    return std::ranges::all_of(items.view(), [&](Token item) { return item == next++; });
  }
};

void buffers_keep_their_items_in_a_heap_that_overflows() {
  Heap heap(2U << 20U);  // it may take three chunks
  std::vector<Counting> all(600);
  std::mt19937 random(1);
  const auto below = [&](std::uint32_t end) { return static_cast<std::uint32_t>(random() % end); };
  for (int round = 0; round < 40'000; ++round) {
    Counting& one = all[below(600)];
    expect(one.is_whole());
    const std::uint32_t size = one.items.size();
    const std::uint32_t count = 1 + below(1U << below(below(50) == 0 ? 20 : 16));
    const std::uint32_t cut = size < 2 ? 0 : 1 + below(size - 1);
    switch (cut == 0 ? 0 : below(6)) {
      case 0:
        one = {Buffer<Token>(heap, count), static_cast<Token>(below(1U << 30U))};
        [[fallthrough]];
      case 1:
        one.add(count);
        break;
      case 2:
        one.items.truncate(cut);
        one.items.shrink();
        break;
      case 3:
        one = {one.items.slice(cut, size), one.first + static_cast<Token>(cut)};
        one.items.shrink_if_orphaned();
        break;
      case 4:
        all[below(600)] = {one.items.slice(0, cut), one.first};
        break;
      default:
        Counting head{one.items.split(cut), one.first};
        one.first += static_cast<Token>(cut);
        all[below(600)] = std::move(head);
    }
    expect(heap.chunks() <= 3);
  }
  expect(heap.chunks() == 3 && std::ranges::all_of(all, &Counting::is_whole));
  all.clear();
  expect(heap.chunks() == 1);  // so all its gaps have merged
}

void asan_may_touch_only_what_is_in_use() {
#ifdef __SANITIZE_ADDRESS__
  Heap heap(2U << 20U);
  expect(heap.allocate(1U << 19U) == nullptr);  // the first bytes are left to malloc
  char* const piece = static_cast<char*>(heap.allocate(204));
  const auto only = [&](int begin, int end) {
    for (int i = -8; i < 400; ++i)
      expect((__asan_address_is_poisoned(piece + i) == 0) == (begin <= i && i < end));
  };
  only(0, 204);
  for (const int size : {300, 100}) {
    expect(heap.resize(piece, static_cast<std::size_t>(size)));
    only(0, size);
  }
  heap.free_front(piece, 40);
  only(40, 100);
  heap.free(piece + 40);
  only(0, 0);
#endif
}

void only_a_large_pool_in_use_takes_a_chunk() {
  for (const std::uint32_t blocks : {100'000U, 1'000'000U}) {
    BlockPool pool({.num_blocks = blocks, .block_size = kSize});
    cache(pool, Text(0, 1000));
    expect(pool.tree().heap().chunks() == 0);
    for (Token token = 1; token < 100; ++token) cache(pool, Text(token, 1000));
    expect(pool.tree().heap().chunks() == (blocks == 100'000 ? 0 : 1));
    check(pool);
  }
}

void the_pool_takes_free_blocks_and_then_the_oldest_tail() {
  BlockPool pool({.num_blocks = 8, .block_size = kSize});
  const Text old(1, 3);
  const Text recent(2, 3);
  cache(pool, old);
  cache(pool, recent);
  expect(pool.available() == 8 && pool.cached_in(kDevice) == 6);
  const Ids taken = allocate(pool, 3);
  expect(taken == Ids{2, 6, 7} && pool.available() == 5);
  expect(find(pool, old).end == 2 && find(pool, recent).end == 3);
  pool.arena().free(taken);
  check(pool);
}

void the_pool_writes_what_it_evicts_to_a_tier() {
  BlockPool pool({.num_blocks = 4, .block_size = kSize, .tiers = {{.name = "host", .size = 8}}});
  const Text text(1, 4);
  cache(pool, text);
  const Ids taken = allocate(pool, 1);
  const std::vector<Transfer> transfers = pool.transfers().hand_out();
  expect(transfers.size() == 1 && transfers[0].blocking && transfers[0].source.blocks == taken);
  expect(pool.transfers().finish(transfers[0].id, kAny, false));
  expect(find(pool, text).end == 3 && find(pool, text, in_any_tier({})).end == 4);
  pool.arena().free(taken);
  check(pool);
}

void the_pool_counts_groups_in_whole_slabs() {
  const BlockPool pool(
      {.num_blocks = 20, .block_size = kSize, .groups = {{.size = 2}, {.size = 3}}});
  expect(pool.capacity().slab_size() == 6 && pool.capacity().units() == 18);
  expect(pool.capacity().footprint(kSize, 1) == 12 && pool.capacity().max_length() == 3 * kSize);
}

void a_table_keeps_what_it_shares_when_the_other_lets_go() {
  BlockPool pool({.num_blocks = 8, .block_size = kSize});
  const Text text(1, 4);
  BlockTable first = compute(pool, text, 2);
  expect(first.is_shared(pool, 1) && !first.is_shared(pool, 2));
  BlockTable second = first.copy_ids(0, 3);
  second.share(pool, first, 0, 3);
  expect(first.is_shared(pool, 2) && !first.is_shared(pool, 3));
  check(pool, {&first, &second});

  first.release(pool);
  expect(pool.available() == 5 && pool.cached_in(kDevice) == 0 && !second.is_shared(pool, 2));
  second.split(pool.tree(), 1);
  second.cut(pool, 1);
  expect(second.end() == 1 && pool.available() == 7 && pool.cached_in(kDevice) == 1);
  check(pool, {&second});
}

void a_table_holds_a_hit_against_eviction() {
  BlockPool pool({.num_blocks = 4, .block_size = kSize});
  cache(pool, Text(1, 4));
  const Tree::Found hit = find(pool, Text(1, 2));
  BlockTable table(0, 0);
  table.read(pool.tree(), hit);
  expect(pool.available() == 4);
  table.acquire(pool.tree(), hit, 0);
  expect(ids_of(table.ids()) == Ids{0, 1} && pool.available() == 2);
  expect(allocate(pool, 2) == Ids{2, 3});
}

void a_table_slides() {
  BlockPool pool({.num_blocks = 8,
                  .block_size = kSize,
                  .groups = {{.kind = GroupKind::kWindow, .window = 2 * kSize}}});
  BlockTable table = compute(pool, Text(1, 5), 2);
  table.split(pool.tree(), 3);
  table.slide(pool, 3);
  expect(table.base() == 3 && ids_of(table.ids()) == Ids{3, 4} && table.at(4) == 4);
  expect(pool.available() == 6 && pool.cached_in(kDevice) == 2);
  check(pool, {&table});
}

// A pool of 8 blocks: 1 is free, 2 are cached, and two sequences have reserved 3 and 2.
struct Crowded {
  Crowded() {
    cache(pool, Text(1, 2));
    for (const std::uint32_t blocks : {3U, 2U}) {
      const Text text(7, blocks);
      sequences.prepare_add();
      victims.push_back(sequences.add(Sequence(
          pool, sequences.totals(), {.ids = Buffer<Token>(Tokens(text.tokens))}, {}, kMaxCount)));
      AllocationPlan plan(pool, sequences, {});
      expect(reserve(pool, plan, sequences.at(victims.back()), blocks * kSize) == 0);
    }
  }
  Ids sizes() {
    return {static_cast<BlockId>(sequences.at(victims[0]).tables()[0].end()),
            static_cast<BlockId>(sequences.at(victims[1]).tables()[0].end()),
            static_cast<BlockId>(pool.cached_in(kDevice))};
  }

  BlockPool pool{{.num_blocks = 8, .block_size = kSize}};
  Sequences sequences{pool};
  std::vector<SequenceId> victims;
};

void a_plan_evicts_before_it_trims_and_takes_only_what_is_missing() {
  const std::vector<Ids> left = {{3, 2, 2}, {3, 2, 2}, {3, 2, 1}, {3, 2, 0}, {2, 2, 0},
                                 {1, 2, 0}, {0, 2, 0}, {0, 1, 0}, {0, 0, 0}};
  for (std::uint32_t wanted = 0; wanted < left.size(); ++wanted) {
    Crowded crowded;
    AllocationPlan plan(crowded.pool, crowded.sequences, crowded.victims);
    plan.need(0, wanted);
    expect(plan.prepare() == 0 && crowded.sizes() == left[0]);
    plan.apply();
    expect(crowded.sizes() == left[wanted]);
    BlockTable table(0, 0);
    table.reserve(wanted);
    table.extend(plan.next(0, wanted, kAny));
    check(crowded.pool, {&table, &crowded.sequences.at(crowded.victims[0]).tables()[0],
                         &crowded.sequences.at(crowded.victims[1]).tables()[0]});
  }
}

void a_plan_that_lacks_blocks_changes_nothing() {
  Crowded crowded;
  AllocationPlan plan(crowded.pool, crowded.sequences, crowded.victims);
  plan.involve(crowded.sequences.at(crowded.victims[0]));  // so it is no victim
  plan.need(0, 7);
  expect(plan.prepare() == 2 && crowded.sizes() == Ids{3, 2, 2});
}

}  // namespace
}  // namespace kvcore

int main() {
  using namespace kvcore;
  buffers_keep_their_items_in_a_heap_that_overflows();
  asan_may_touch_only_what_is_in_use();
  only_a_large_pool_in_use_takes_a_chunk();
  the_pool_takes_free_blocks_and_then_the_oldest_tail();
  the_pool_writes_what_it_evicts_to_a_tier();
  the_pool_counts_groups_in_whole_slabs();
  a_table_keeps_what_it_shares_when_the_other_lets_go();
  a_table_holds_a_hit_against_eviction();
  a_table_slides();
  a_plan_evicts_before_it_trims_and_takes_only_what_is_missing();
  a_plan_that_lacks_blocks_changes_nothing();
  std::puts("The components have passed.");
}
