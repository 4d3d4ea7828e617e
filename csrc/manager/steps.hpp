#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "containers/pool.hpp"
#include "manager/loads.hpp"
#include "manager/sequences.hpp"

namespace kvcore {

// The steps that callers have. A step collects a row for each sequence of a forward pass, and
// keeps every block that the pass can touch held until it is committed or aborted. Only a commit
// makes slots count as computed.
class Steps {
 public:
  Steps(BlockPool& pool, Sequences& sequences, Loads& loads)
      : pool_(pool), sequences_(sequences), loads_(loads) {}

  [[nodiscard]] bool contains(StepId id) const noexcept { return all_.contains(id); }
  // Throws for a stale or foreign handle.
  [[nodiscard]] Step& at(StepId id) { return all_.at(id, "step", "manager"); }
  template <class Visit>
  void for_each(Visit visit) const {
    all_.for_each([&](std::uint32_t, const Step& step) { visit(step); });
  }

  StepId make(const StepOptions& options);
  void remove(StepId id) {
    abort(at(id));
    all_.destroy(id.index);
  }

  // As the calls of BlockManager. add() is in new_rows.cpp.
  std::uint64_t add(Step& step, SequenceIds ids, std::span<const std::int32_t> counts,
                    SequenceIds victims, SequenceIds sources);
  void commit(Step& step, const Sampled& sampled, std::span<std::int32_t> gained);
  void abort(Step& step);

 private:
  void release_own_blocks(Step& step) noexcept;
  void clear(Step& step) noexcept;

  BlockPool& pool_;
  Sequences& sequences_;
  Loads& loads_;
  Pool<Step> all_;
  // These are lent to each add(), so that a decode step need not allocate them.
  std::vector<Sequence*> found_;
  std::vector<Row*> growing_;
};

}  // namespace kvcore
