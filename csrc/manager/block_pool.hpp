#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "index/tree.hpp"
#include "kvcore/manager.hpp"
#include "manager/capacity.hpp"
#include "manager/migration.hpp"
#include "manager/prompt.hpp"

namespace kvcore {

// All the blocks of the device and of the lower tiers. It knows no sequence.
//
// A block is free, or private to the tables that count a reference to it in its tier's arena, or
// part of an extent of the tree. An extent that nobody holds is cached: its blocks are available,
// and allocate() evicts them when the free ones run out. Whatever the tree gives up returns to its
// arena.
class BlockPool {
 public:
  // Throws if the options are impossible.
  explicit BlockPool(ManagerOptions options);

  [[nodiscard]] const ManagerOptions& options() const noexcept { return options_; }
  [[nodiscard]] std::uint32_t block_size() const noexcept { return options_.block_size; }
  [[nodiscard]] const Lanes& lanes() const noexcept { return tree_.lanes(); }
  [[nodiscard]] const Capacity& capacity() const noexcept { return capacity_; }
  [[nodiscard]] bool has_tiers() const noexcept { return !options_.tiers.empty(); }

  [[nodiscard]] Tree& tree() noexcept { return tree_; }
  [[nodiscard]] const Tree& tree() const noexcept { return tree_; }
  [[nodiscard]] Arena& arena() noexcept { return arena_; }  // the device's
  [[nodiscard]] const Arena& arena() const noexcept { return arena_; }
  [[nodiscard]] std::span<const Tier> tiers() const noexcept { return tiers_; }
  [[nodiscard]] Transfers& transfers() noexcept { return transfers_; }
  [[nodiscard]] const Transfers& transfers() const noexcept { return transfers_; }
  [[nodiscard]] Migration& migration() noexcept { return migration_; }
  [[nodiscard]] const Migration& migration() const noexcept { return migration_; }

  [[nodiscard]] std::uint32_t blocks_for(std::uint32_t tokens) const noexcept {
    tokens += options_.block_size - 1;
    return block_shift_ == kNone ? tokens / options_.block_size : tokens >> block_shift_;
  }
  [[nodiscard]] std::uint32_t whole_blocks(std::uint32_t tokens) const noexcept {
    return block_shift_ == kNone ? tokens / options_.block_size : tokens >> block_shift_;
  }
  // The first position that a lane needs to go on after so many tokens.
  [[nodiscard]] std::uint32_t first_needed(const Lane& lane, std::uint32_t tokens) const noexcept {
    return lane.first(lane.is_state() ? blocks_for(tokens) : tokens / block_size());
  }
  // How many of so many tokens have KV that does not depend on what follows, and need no logits.
  [[nodiscard]] std::uint32_t settled(std::uint32_t length) const noexcept {
    return length - std::min(length, std::max(options_.key_lookahead, 1U));
  }
  // The device's free and cached units.
  [[nodiscard]] std::uint32_t available() const noexcept {
    if (lanes().are_plain()) return arena_.available() + tree_.cached();
    const Tier& device = tiers_[kDevice];
    return static_cast<std::uint32_t>(device.capacity() - device.units(&Arena::held));
  }
  [[nodiscard]] std::uint64_t cached_in(std::uint32_t tier) const noexcept {
    return lanes().are_plain() ? tree_.order().cached(tier) : tiers_[tier].units(&Arena::idle);
  }

  // --- Taking blocks. They must be available, and each comes with one reference. ---

  // Fills `out` with the blocks of one group after those of another. Not for a pool with domains.
  void allocate(const Demand& demand, BlockId* out) noexcept;
  // For a pool with domains: from `home`, while that has any.
  void allocate(std::span<BlockId> out, std::uint32_t home) noexcept {
    migration_.take(out, {}, home);
  }

  // --- Finding blocks ---

  // The longest cached prefix that a prompt of `length` tokens may use.
  [[nodiscard]] Tree::Found find_hit(Key key, std::size_t length, std::uint32_t max_hit,
                                     const Want& want) const noexcept;

  // A new fragment with no extent, which the caller must fill or remove.
  RunId add_fragment(std::uint32_t filled);
  // Tells it what a lower tier has; see BlockManager::restore().
  Location restore(const Traits& traits, Key key, std::uint32_t start, std::uint32_t end,
                   bool evict);

  // A number that it has not given before, with which a sequence marks a change of its block ids.
  std::uint64_t new_stamp() noexcept { return ++stamp_; }

  // `arena` has every block that is in use, under the id that the tree and the tables have for it.
  void replace_arena(Arena&& arena, const Capacity& capacity) noexcept;

  // --- Checks of a caller's arguments, which throw ---

  void check_place(std::uint32_t tier, std::uint32_t codec = kAny,
                   std::uint32_t domain = kAny) const;
  void check_group(std::uint32_t group) const;
  void check_plain(const char* call) const;
  void check_can_splice() const;
  [[nodiscard]] Want want_of(const AdmitOptions& options) const;
  [[nodiscard]] Prompt check_prompt(Tokens tokens, const AdmitOptions& options) const;

 private:
  void make_way(Key key, std::uint32_t start, std::uint32_t end, const Traits& traits);

  ManagerOptions options_;
  std::vector<Tier> tiers_;
  Arena& arena_;
  Tree tree_;
  Transfers transfers_{tree_, tiers_};
  Migration migration_{tree_, tiers_, transfers_, options_};
  Capacity capacity_;
  std::uint32_t block_shift_;  // kNone unless the block size is a power of two
  std::uint64_t stamp_ = 0;
  std::uint64_t fragments_ = 0;
};

inline Want in_any_tier(Want want) noexcept {
  want.last_tier = kAny;
  want.state = State::kArriving;
  return want;
}

}  // namespace kvcore
