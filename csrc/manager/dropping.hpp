// How the cache forgets KV that must not be used again. Runs that are held stay with their holders,
// but are never found again; their pins end, and their sequences stop publishing.
#pragma once

#include <cstdint>

#include "manager/loads.hpp"
#include "manager/pins.hpp"

namespace kvcore {

struct Dropped {
  std::uint64_t blocks = 0;
  std::uint32_t head = 0;  // the prefix's first blocks, which stay
};

// After runs were forgotten: the pins, the loads and the sequences that hold them.
void disown_stale(BlockPool& pool, Sequences& sequences, Loads& loads, Pins& pins) noexcept;

// As the calls of BlockManager.
void reset(BlockPool& pool, Sequences& sequences, Loads& loads, Pins& pins) noexcept;
Dropped drop(BlockPool& pool, Sequences& sequences, Loads& loads, Pins& pins,
             const Prefix& dropped);

}  // namespace kvcore
