// Which worker holds which prefix in which tier, as far as the workers' events tell.
//
// The index keeps a 64-bit digest of each block and no tokens. So it may guide a request, but only
// the worker's own cache decides a hit. Every call is thread-safe, and lookups run side by side.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kvcore/events.hpp"
#include "kvcore/scope.hpp"
#include "kvcore/types.hpp"

namespace kvcore {

class RouterIndex {
 public:
  using WorkerId = std::uint64_t;  // the caller's choice
  static constexpr std::uint32_t kMaxTiers = 64;

  // Its arrays are borrowed for the call, so it needs no storage. Hashes need only be consistent
  // within one worker. A kStored without tokens adds its tier to blocks that the worker has in
  // another. A layout holds until another comes, or a kCleared.
  using Event = CacheEvent;

  struct Overlap {
    WorkerId worker;
    std::uint32_t tier;
    std::uint32_t blocks;
  };

  struct Stats {
    std::uint64_t workers = 0;          // that hold something
    std::uint64_t blocks = 0;           // summed over the workers, in however many tiers
    std::uint64_t distinct_blocks = 0;  // those, and the blocks before them, each once
    std::uint64_t runs = 0;
  };

  explicit RouterIndex(std::uint32_t block_size);
  RouterIndex(const RouterIndex&) = delete;
  RouterIndex& operator=(const RouterIndex&) = delete;
  ~RouterIndex();

  // Applies one worker's events in order. Storing what is there, or removing what is not, changes
  // nothing. Returns how many were a kOverflow or stored below an unknown parent; after any, the
  // worker's snapshot is due. A malformed event throws before any is applied. After std::bad_alloc
  // the worker is forgotten.
  std::size_t apply(WorkerId worker, std::span<const Event> events);

  void remove_worker(WorkerId worker) noexcept;

  // The prompt's leading whole blocks that each worker has without a gap, each counted in its
  // fastest tier. Entries are in order of worker and then of tier, and none is 0. With layer groups
  // they stop where a hit can end, and count for no faster tier than its windows and states need.
  [[nodiscard]] std::vector<Overlap> overlaps(Tokens tokens, const Scope& scope = {}) const;

  [[nodiscard]] std::uint32_t block_size() const noexcept;
  [[nodiscard]] Stats stats() const;
  // A full audit. Throws ErrorKind::kInvariant on the first fault.
  void check() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kvcore
