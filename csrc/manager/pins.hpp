#pragma once

#include <cstdint>
#include <vector>

#include "containers/pool.hpp"
#include "manager/block_table.hpp"

namespace kvcore {

// The prefixes that callers keep on the device. A pin is a table for each lane and a time to live.
// Together they never hold more than the pin budget, in which a shared block counts once.
class Pins {
 public:
  explicit Pins(BlockPool& pool) : pool_(pool) {}

  [[nodiscard]] std::uint64_t units() const noexcept { return units_; }

  // As the calls of BlockManager.
  Pinned pin(Tokens tokens, const AdmitOptions& options, double ttl);
  bool unpin(PinId id);

  // Ends the pins whose time is up, by the clock of the tree's claims.
  void expire() noexcept;
  // Ends the pins that a drop or a reset has covered.
  void end_stale() noexcept;

  // Prepares pin() and renumber() for the ids that the pool has now.
  void prepare_ids();
  template <class NewId>
  void renumber(const NewId& new_id) noexcept {
    pins_.for_each([&](std::uint32_t, const Pin& pin) { count(pin, false); });
    pins_.for_each([&](std::uint32_t index, const Pin& pin) {
      pins_[index].tables.for_each([&](BlockTable& table) { table.renumber(new_id); });
      count(pin, true);
    });
  }

  template <class Visit>
  void for_each_table(const Visit& visit) const {
    pins_.for_each([&](std::uint32_t, const Pin& pin) { pin.tables.for_each(visit); });
  }
  void check() const;

 private:
  struct Pin {
    BlockTables tables;
    Timers::iterator timer;
  };

  [[nodiscard]] std::uint64_t unpinned(const Tree::Found& found) const noexcept;
  void count(const Pin& pin, bool is_added) noexcept;
  void end(std::uint32_t index) noexcept;

  BlockPool& pool_;
  Pool<Pin> pins_;
  Timers timers_;
  std::vector<std::vector<std::uint32_t>> counts_;  // of the pins on each block, by group and id
  std::uint64_t units_ = 0;
};

}  // namespace kvcore
