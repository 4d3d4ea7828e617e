// What a cache tells routers: which prefixes it has, in which tiers.
//
// Events describe the set of (block, tier), so a second copy in a tier makes none, and a move is a
// store and then a removal. A block counts from when its transfer is planned. A stored block's
// parent was announced before it; if no tier has that parent, it is stored and removed again around
// its child. With layer groups they describe the first full group.
#pragma once

#include <cstdint>
#include <vector>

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
  std::vector<std::uint64_t> hashes;
  // The rest is only for kStored.
  std::uint64_t parent = 0;  // 0 if it starts a sequence
  std::uint32_t start = 0;   // blocks before it
  std::vector<Token> tokens;
  Scope scope;  // of media, only those that begin in its first block; none begins in another
};

}  // namespace kvcore
