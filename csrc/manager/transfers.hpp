#pragma once

#include <cstdint>
#include <vector>

#include "containers/pool.hpp"
#include "index/tree.hpp"
#include "manager/tier.hpp"

namespace kvcore {

// The transfers that are planned and have not ended, and the order between them.
//
// A transfer anchors its target. It anchors its source too, unless eviction is taking those blocks:
// then they go to their new owner at once, and whatever writes to that tier later waits for it. A
// later transfer waits by being withheld; a step, by the rule for `blocking`.
class Transfers {
 public:
  Transfers(Tree& tree, std::vector<Tier>& tiers) : tree_(tree), tiers_(tiers) {}

  // Transfers planned from now on have at least this number.
  [[nodiscard]] std::uint64_t serial() const noexcept { return serial_; }
  [[nodiscard]] std::uint32_t blocking() const noexcept { return blocking_; }
  [[nodiscard]] std::uint32_t size() const noexcept { return planned_.size(); }
  // How many anchor blocks of that tier.
  [[nodiscard]] std::uint32_t anchored_in(std::uint32_t tier) const noexcept;
  [[nodiscard]] bool contains(TransferId id) const noexcept { return planned_.contains(id); }

  // Is one that writes to the device still to be handed out?
  [[nodiscard]] bool withholds_loads() const noexcept;

  // Has no drop or reset covered its blocks?
  [[nodiscard]] bool is_current(TransferId id);

  // Makes extents of `blocks` on `range`, which must end at the end of its run.
  void place(Hold range, const Traits& traits, Blocks blocks);

  // Plans a copy of the first blocks of `source` to `blocks`, which become arriving extents.
  void send(TransferKind kind, const Stretch& source, bool anchors_source, Traits target,
            Blocks blocks);
  void erase(const Traits& traits, Blocks blocks) noexcept;

  [[nodiscard]] std::vector<Transfer> hand_out();
  // `arrived` may be kAny. Returns whether all did.
  bool finish(TransferId id, std::uint32_t arrived, bool keep_source);
  void cancel(TransferId id) noexcept { end(id.index, 0); }

  // Is a blocking transfer from before `serial` still to be handed out?
  [[nodiscard]] bool has_overdue(std::uint64_t serial) const noexcept;
  // Ends those, whose sources may be overwritten by now, and the ones whose sources have failed.
  void cancel_hopeless(std::uint64_t serial) noexcept;

  void tally(Tree::Tally& anchors) const;

 private:
  struct Planned {
    TransferKind kind = TransferKind::kDemote;
    Stretch source;
    Stretch target;  // empty for kErase
    std::uint64_t serial = 0;
    bool anchors_source = false;
    bool handed_out = false;

    [[nodiscard]] bool is_blocking() const noexcept {
      return !anchors_source && source.traits.tier == kDevice;
    }
    [[nodiscard]] bool is_overdue(std::uint64_t before) const noexcept {
      return is_blocking() && !handed_out && serial < before;
    }
  };

  [[nodiscard]] Planned* joinable(const Planned& planned, Hold range) noexcept;
  void reserve();
  void add(Planned&& planned) noexcept;
  [[nodiscard]] State state_of_source(const Planned& planned) const noexcept;
  [[nodiscard]] Transfer describe(std::uint32_t index) const;
  void end(std::uint32_t index, std::uint32_t arrived) noexcept;

  Tree& tree_;
  std::vector<Tier>& tiers_;
  Pool<Planned> planned_;
  std::vector<std::uint32_t> open_;  // oldest first
  std::uint64_t serial_ = 0;
  std::uint32_t blocking_ = 0;
  std::uint32_t waiting_ = 0;  // not handed out yet
};

}  // namespace kvcore
