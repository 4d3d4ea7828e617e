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

// The block of `writer` at `position` is invalid, and what the tree had from there on is forgotten.
// Ends the pins and loads on that, and keeps all who may have read the block from publishing.
void disown_readers(BlockPool& pool, Sequences& sequences, Loads& loads, Pins& pins,
                    const Sequence& writer, std::uint32_t position) noexcept;

// As the calls of BlockManager.
void reset(BlockPool& pool, Sequences& sequences, Loads& loads, Pins& pins) noexcept;
Dropped drop(BlockPool& pool, Sequences& sequences, Loads& loads, Pins& pins,
             const Prefix& dropped);

}  // namespace kvcore
