#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "manager/budget.hpp"
#include "manager/sequence.hpp"

namespace kvcore {

// How many of a run's device extents could leave it with no loss to the cache.
std::uint32_t spare_extents(const Tree& tree, RunId run, std::uint32_t group) noexcept;

// The part of an AllocationPlan that looks at holders. It works out, without changing anything,
// which of a call's writes need a copy, and how far each victim must be trimmed so that exactly the
// missing blocks become available.
class TrimPlan {
 public:
  struct Cut {
    Sequence* victim;
    std::uint32_t keep;  // blocks
  };

  TrimPlan(const BlockPool& pool, Budget budget)
      : pool_(pool), arena_(pool.arena()), tree_(pool.tree()), budget_(std::move(budget)) {}

  [[nodiscard]] Budget& budget() noexcept { return budget_; }

  // `seq` is to write, in `step`, to a block that is not its alone. Call in the order of the rows.
  void write(Sequence& seq, std::uint32_t lane, std::uint32_t position, const Step& step);

  // The caller will let go of positions [begin, end) of `table`, which have the same holders.
  void give_up(const BlockTable& table, std::uint32_t holders, std::uint32_t begin,
               std::uint32_t end);

  // Returns the units that are missing even after every cut. Victims must be distinct and outside
  // open steps.
  std::uint64_t plan(std::span<Sequence* const> victims);

  // The plan.
  [[nodiscard]] std::uint64_t trimmed() const noexcept { return trimmed_; }
  [[nodiscard]] std::span<const Cut> cuts() const noexcept { return cuts_; }
  // What the last cut's victim goes on from, if it would otherwise lose everything.
  [[nodiscard]] const std::optional<Tree::Found>& fallback() const noexcept { return fallback_; }
  [[nodiscard]] bool writes_in_place(const Sequence& seq, std::uint32_t lane,
                                     std::uint32_t position) const;

 private:
  using Name = std::uint64_t;  // a group, and a block or a run

  // The rows that want to write to one block. All but the last copy it; the last need not, if
  // nobody else can read the block.
  struct Writers {
    Sequence* last = nullptr;
    std::uint32_t lane = 0;
    std::uint32_t position = 0;  // in its table
    std::uint32_t others = 0;    // holders besides these and the step's copy sources
    bool pinned = false;         // an open row will go on holding it
    bool in_place = false;
  };
  // How the victims let go of a private block, or of an extent, that has several holders.
  struct Dropped {
    std::uint32_t holders = 0;
    std::uint32_t gained = 0;  // how many of its last blocks that was worth
  };
  // After pruning, a private block may be at another position for each of its holders.
  struct Dropper {
    std::size_t cut;  // in cuts_
    const Dropped* dropped;
    std::uint32_t end;
  };

  void spare_copy(Writers& writers) noexcept;
  void trim(const BlockTable& table);
  void trim_lanes(const Sequence& victim);
  void let_go(const BlockTable& table, std::uint32_t holders, std::uint32_t begin,
              std::uint32_t end);

  const BlockPool& pool_;
  const Arena& arena_;
  const Tree& tree_;
  Budget budget_;
  std::uint64_t missing_ = 0;
  std::uint64_t trimmed_ = 0;
  std::vector<Writers> writers_;
  std::unordered_map<Name, std::size_t> writers_of_;
  std::unordered_map<Name, Dropped> dropped_;  // an extent goes by its last block
  std::vector<Dropper> droppers_;
  std::vector<Cut> cuts_;
  std::optional<Tree::Found> fallback_;
};

}  // namespace kvcore
