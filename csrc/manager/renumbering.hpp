#pragma once

#include <cstdint>
#include <vector>

#include "manager/pins.hpp"
#include "manager/steps.hpp"

namespace kvcore {

// The calls that give device blocks other ids. Every owner of an id must follow at once, so they
// refuse to move a block while a step, a load or a transfer could be using it. It has no state of
// its own.
class Renumbering {
 public:
  Renumbering(BlockPool& pool, Sequences& sequences, const Steps& steps, const Loads& loads,
              Pins& pins)
      : pool_(pool), sequences_(sequences), steps_(steps), loads_(loads), pins_(pins) {}

  // As the calls of BlockManager. Each has a file of its name.
  std::vector<BlockCopy> resize(std::uint32_t num_blocks, SequenceIds victims);
  std::vector<std::vector<BlockCopy>> compact();

 private:
  using NewIds = std::vector<std::vector<BlockId>>;  // by group and old id

  // Throws unless the pool is at rest. Otherwise every block keeps its id in the result.
  [[nodiscard]] NewIds prepare(const char* purpose);
  // Changes the ids in the tree and in every table, but not in the arena.
  void apply(const NewIds& ids) noexcept;

  BlockPool& pool_;
  Sequences& sequences_;
  const Steps& steps_;
  const Loads& loads_;
  Pins& pins_;
};

}  // namespace kvcore
