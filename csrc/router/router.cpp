// Checks and digests events outside the lock, and hands them to the index under it.
#include "kvcore/router.hpp"

#include <algorithm>
#include <mutex>
#include <new>
#include <shared_mutex>

#include "containers/buffer.hpp"
#include "containers/fail.hpp"
#include "index/key.hpp"
#include "router/fleet_index.hpp"

namespace kvcore {
namespace {

using Kind = CacheEvent::Kind;

struct Digested {
  Buffer<router::Digest> digests;  // none unless it stores tokens
  Marks marks;
  std::unique_ptr<const Lanes> lanes;  // null unless it has a layout
};

Digested digest(const RouterIndex::Event& event, std::uint32_t block_size) {
  const std::size_t blocks = event.hashes.size();
  if (event.tier >= RouterIndex::kMaxTiers) {
    fail(ErrorKind::kArgument, "its tier is number ", event.tier + std::size_t{1},
         " but an index tells at most ", RouterIndex::kMaxTiers, " apart");
  }
  Digested made;
  if (!event.layout.empty()) {
    made.lanes = std::make_unique<const Lanes>(event.layout, block_size);
    if (!(*made.lanes)[0].is_full()) fail(ErrorKind::kArgument, "its layout needs a full group");
  }
  if (event.kind != Kind::kStored || event.tokens.empty()) return made;
  if (event.tokens.size() != blocks * block_size) {
    fail(ErrorKind::kArgument, "it has ", event.tokens.size(), " tokens for ", blocks,
         " hashes, but the index's block_size is ", block_size, "; it must be the worker's");
  }
  if (std::ranges::find(event.hashes, 0) != event.hashes.end()) {
    fail(ErrorKind::kArgument, "one of its hashes is 0, which stands for no block");
  }
  made.marks = Marks(event.scope, kMaxCount, block_size);
  if (!router::digest_blocks(event.tokens.data(), block_size,
                             {made.digests.extend(blocks), blocks})) {
    copy_tokens(event.tokens, nullptr);  // names the token
  }
  return made;
}

// Returns whether the worker's picture is still whole.
bool enter(router::FleetIndex& index, RouterIndex::WorkerId worker, const RouterIndex::Event& event,
           Digested& made) {
  switch (event.kind) {
    case Kind::kStored:
      if (event.tokens.empty()) return index.update(worker, event.tier, true, event.hashes);
      return index.store(worker, event.tier, event.parent, event.hashes,
                         {made.digests.data(), made.digests.size()}, made.marks);
    case Kind::kRemoved:
      index.update(worker, event.tier, false, event.hashes);
      return true;
    case Kind::kCleared:
      index.clear(worker);
      return true;
    default:
      return false;
  }
}

void enter(router::GroupIndex& groups, RouterIndex::WorkerId worker,
           const RouterIndex::Event& event, Digested& made) {
  if (event.kind == Kind::kCleared) groups.clear(worker);
  if (made.lanes) groups.set_layout(worker, std::move(made.lanes));
  if (event.groups == 0) return;
  groups.update(worker, event.tier, event.kind == Kind::kStored, event.groups, event.group_hashes);
}

}  // namespace

struct RouterIndex::State {
  std::uint32_t block_size = 0;
  std::shared_mutex mutex;
  router::FleetIndex index;
  router::GroupIndex groups;

  void clear(WorkerId worker) noexcept {
    index.clear(worker);
    groups.clear(worker);
  }
};

RouterIndex::RouterIndex(std::uint32_t block_size) : state_(std::make_unique<State>()) {
  check_block_size(block_size);
  state_->block_size = block_size;
}

RouterIndex::~RouterIndex() = default;

std::size_t RouterIndex::apply(WorkerId worker, std::span<const Event> events) {
  std::size_t unplaced = 0;
  std::vector<Digested> made;
  try {
    made.reserve(events.size());
    for (const Event& event : events) made.push_back(digest(event, state_->block_size));
    const std::unique_lock lock(state_->mutex);
    try {
      for (std::size_t i = 0; i < events.size(); ++i) {
        if (!enter(state_->index, worker, events[i], made[i])) ++unplaced;
        enter(state_->groups, worker, events[i], made[i]);
      }
    } catch (const std::bad_alloc&) {
      state_->clear(worker);  // before a lookup can meet what is half made
      throw;
    }
  } catch (const Error& error) {
    fail(error.kind(), "events[", made.size(), "]: ", error.what());
  } catch (const std::bad_alloc&) {
    remove_worker(worker);
    throw;
  }
  return unplaced;
}

void RouterIndex::remove_worker(WorkerId worker) noexcept {
  const std::unique_lock lock(state_->mutex);
  state_->clear(worker);
}

std::vector<RouterIndex::Overlap> RouterIndex::overlaps(Tokens tokens, const Scope& scope) const {
  copy_tokens(tokens, nullptr);
  const Marks marks(scope, tokens.size(), state_->block_size);
  const std::shared_lock lock(state_->mutex);
  return state_->index.overlaps(tokens, state_->block_size, marks, state_->groups);
}

std::uint32_t RouterIndex::block_size() const noexcept { return state_->block_size; }

RouterIndex::Stats RouterIndex::stats() const {
  const std::shared_lock lock(state_->mutex);
  return state_->index.stats();
}

void RouterIndex::check() const {
  const std::shared_lock lock(state_->mutex);
  state_->index.check();
}

}  // namespace kvcore
