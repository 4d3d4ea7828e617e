#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "index/tree.hpp"
#include "manager/dormancy.hpp"
#include "manager/early_blocks.hpp"
#include "manager/tier.hpp"
#include "manager/transfers.hpp"

namespace kvcore {

// Keeps stretches anchored while room is made, so that eviction spares them.
class Anchors {
 public:
  explicit Anchors(Tree& tree) : tree_(tree) {}
  ~Anchors() {
    for (Stretch& stretch : stretches_) {
      tree_.unanchor(stretch);
      tree_.spare_ids().give(std::move(stretch.blocks));
    }
  }
  Anchors(const Anchors&) = delete;
  Anchors& operator=(const Anchors&) = delete;

  void add(ExtentId id) { tree_.anchor(stretches_.emplace_back(tree_.stretch(id))); }
  [[nodiscard]] std::span<const Stretch> stretches() const noexcept { return stretches_; }

 private:
  Tree& tree_;
  std::vector<Stretch> stretches_;
};

// Finds room in a tier, passes what it evicts to the next, and plans copies of runs. It knows no
// sequences. Nothing here throws: without the memory to plan a copy, there is none.
class Migration {
 public:
  struct Order {
    TransferKind kind = TransferKind::kDemote;
    std::uint32_t group = 0;
    std::uint32_t tier = kDevice;
    std::uint32_t codec = kAny;
    std::uint32_t domain = kAny;            // by default the source's, if both tiers have as many
    Fidelity worst = Fidelity::kQuantized;  // of a source that is to move up
    Awaited awaited = Awaited::kNo;
    bool evicting = false;  // the source is about to be given away
    bool frees = false;     // a run's highest copy goes once the new one has arrived
  };

  Migration(Tree& tree, std::vector<Tier>& tiers, Transfers& transfers,
            const ManagerOptions& options)
      : tree_(tree),
        tiers_(tiers),
        transfers_(transfers),
        options_(options),
        dormancy_(tree, tiers) {}

  [[nodiscard]] Dormancy& dormancy() noexcept { return dormancy_; }
  [[nodiscard]] const Dormancy& dormancy() const noexcept { return dormancy_; }

  [[nodiscard]] EarlyBlocks& early_blocks() noexcept { return early_blocks_; }

  // Fills `out` with free and evicted blocks, and returns how many it got. They come from the home
  // domain while it has any, and then, unless `strict`, from the others.
  std::uint32_t take(std::span<BlockId> out, const Traits& kind, std::uint32_t home,
                     bool strict = false) noexcept;

  // Evicts from the device until the free blocks and slabs would serve all of `demand`.
  void free_up(const Demand& demand) noexcept;
  // Evicts from the device until its blocks, once packed, would fit in so many slabs.
  void evict_to_fit(std::uint32_t slabs) noexcept;

  // Plans copies of the runs of `range` that lack one, from the head down, as far as there are
  // sources and room. Adds the units to `planned`, and returns whether it got to the end.
  bool copy(Hold range, const Order& order, std::uint64_t& planned) noexcept;

  // Writes down an extent that is about to leave its tier, unless that loses nothing. Returns its
  // blocks, since it may be split on the way.
  std::optional<Stretch> save(ExtentId id) noexcept;

  // Writes down a device block as its group's piece of a fragment, if there is room.
  void save_piece(RunId fragment, BlockId block, const Traits& traits);

 private:
  // What a run is copied from, and as what. Without a codec, `extent` is a copy that will do.
  struct Choice {
    ExtentId extent = kNone;
    std::uint32_t codec = kNone;
  };

  [[nodiscard]] bool is_worth_saving(ExtentId id) const noexcept;
  void evict(ExtentId id, std::uint64_t most) noexcept;
  [[nodiscard]] std::uint32_t codec_for(const Traits& source, const Order& order) const noexcept;
  [[nodiscard]] Traits target_of(const Traits& source, const Order& order,
                                 std::uint32_t codec) const noexcept;
  [[nodiscard]] Choice choose(RunId run, const Order& order) const noexcept;
  [[nodiscard]] Choice choose_down(RunId run, const Order& order) const noexcept;
  [[nodiscard]] Choice choose_replica(RunId run, const Order& order) const noexcept;
  std::uint32_t send(const Stretch& source, const Order& order, std::uint32_t codec);

  Tree& tree_;
  std::vector<Tier>& tiers_;
  Transfers& transfers_;
  const ManagerOptions& options_;
  Dormancy dormancy_;
  EarlyBlocks early_blocks_{tree_};
};

}  // namespace kvcore
