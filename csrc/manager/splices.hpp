#pragma once

#include <cstdint>
#include <vector>

#include "manager/sequence.hpp"

namespace kvcore {

// The slots that the new rows of one add() copy from segments. Each must come from a fully computed
// sequence among the call's sources, whose blocks the step then holds.
class Splices {
 public:
  explicit Splices(BlockPool& pool) : pool_(pool) {}

  void add_source(const Sequence& source) { sources_.push_back(&source); }
  // For a new row of a segment or of a composed sequence. Throws if a source is missing.
  void plan(Step& step, Row& row);
  void apply(Step& step) noexcept {
    for (Planned& each : planned_) apply(step, each);
  }

 private:
  struct Planned {
    const Sequence* source;
    Move move;
  };

  [[nodiscard]] const Sequence& find_source(const Sequence& seq, std::size_t number) const;
  void apply(Step& step, Planned& planned) noexcept;

  BlockPool& pool_;
  std::vector<const Sequence*> sources_;
  std::vector<Planned> planned_;
};

// While slots up to `end` are copied, their sources are in the pool beside the sequence.
void check_splice_fits(const BlockPool& pool, std::uint32_t end, std::uint64_t source_slots,
                       const char* advice);

}  // namespace kvcore
