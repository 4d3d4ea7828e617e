// Layer groups: the kinds of layer that a model mixes, each with a block table of its own.
//
// The pool is `num_blocks` units, and block b of a group starts at unit b * size. Whatever counts
// the blocks of a whole pool or tier counts units.
#pragma once

#include <cstdint>

namespace kvcore {

inline constexpr std::uint32_t kMaxGroups = 16;

enum class GroupKind : std::uint8_t {
  kFull,
  kWindow,
  kRecurrent,  // a block is the whole state after some token
};

struct GroupOptions {
  GroupKind kind = GroupKind::kFull;
  std::uint32_t size = 1;    // of one block, in units
  std::uint32_t window = 0;  // tokens that a query attends to, itself among them
  std::uint32_t sinks = 0;   // first tokens that it attends to besides those
  // A state is cached at every multiple of this many tokens, unless it is 0. In any case it is
  // cached at the end of a prompt, and where a prompt leaves a cached one.
  std::uint32_t checkpoint = 0;
};

// Of the device, in units.
struct GroupStats {
  std::uint64_t held = 0;
  std::uint64_t cached = 0;
};

}  // namespace kvcore
