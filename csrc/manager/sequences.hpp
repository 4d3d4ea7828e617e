#pragma once

#include <cstdint>
#include <utility>

#include "containers/pool.hpp"
#include "manager/sequence.hpp"

namespace kvcore {

// The live sequences, by the handles that callers have, and the totals of all that there have been.
// A sequence never moves, so a pointer to one is good until it is removed.
class Sequences {
 public:
  explicit Sequences(const BlockPool& pool) { totals_.by_tier.resize(pool.tiers().size()); }

  [[nodiscard]] std::uint32_t size() const noexcept { return all_.size(); }
  [[nodiscard]] bool contains(SequenceId id) const noexcept { return all_.contains(id); }
  // Throws for a stale or foreign handle.
  [[nodiscard]] Sequence& at(SequenceId id) { return all_.at(id, "sequence", "manager"); }
  [[nodiscard]] Totals& totals() noexcept { return totals_; }
  [[nodiscard]] const Totals& totals() const noexcept { return totals_; }

  template <class Visit>
  void for_each(Visit visit) {
    all_.for_each([&](std::uint32_t index, const Sequence&) { visit(all_[index]); });
  }

  void prepare_add() { all_.reserve(1); }
  SequenceId add(Sequence&& seq) noexcept {
    const std::uint32_t index = all_.make();
    all_[index] = std::move(seq);
    return all_.handle<SequenceId>(index);
  }
  void remove(SequenceId id) noexcept { all_.destroy(id.index); }

  // For Sequence::list_in().
  std::uint64_t new_call() noexcept { return ++calls_; }

 private:
  Pool<Sequence> all_;
  Totals totals_;
  std::uint64_t calls_ = 0;
};

}  // namespace kvcore
