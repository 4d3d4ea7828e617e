// What a cache tells routers: which prefixes it has, in which tiers.
//
// Events describe the set of (block, tier), so a second copy in a tier makes none, and a move is a
// store and then a removal. A block counts from when its transfer is planned. A stored block's
// parent was announced before it; if no tier has that parent, it is stored and removed again around
// its child.
//
// With layer groups, all that is said of the first full group. The other groups' blocks, which
// decide where a hit can end, are in fields of their own, and an event may have only those.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "kvcore/groups.hpp"
#include "kvcore/scope.hpp"
#include "kvcore/types.hpp"

namespace kvcore {

struct CacheEvent {
  enum class Kind : std::uint8_t {
    kStored,
    kRemoved,
    kCleared,
    kOverflow,  // events were lost, and no more come until a snapshot is taken
  };

  Kind kind = Kind::kStored;
  std::uint32_t tier = 0;
  // Of consecutive blocks. Each stands for the scope and the whole prefix, and is never 0. They can
  // collide, so they may guide a request but must not decide a hit.
  std::span<const std::uint64_t> hashes;
  // Bit g: group g gains or loses the blocks `group_hashes`, which need not be those above. A
  // position has the same hash in every group.
  std::uint16_t groups = 0;
  std::span<const std::uint64_t> group_hashes;
  // The rest is only for kStored.
  std::uint64_t parent = 0;  // 0 if it starts a sequence
  std::uint32_t start = 0;   // blocks before it
  Tokens tokens;
  Scope scope;  // of media, only those that begin in its first block; none begins in another
  // All groups, if there are several and it starts a sequence.
  std::span<const GroupOptions> layout;

  // Keeps the arrays alive. The events that a manager gives in one call share it.
  std::shared_ptr<const void> storage;
};

}  // namespace kvcore
