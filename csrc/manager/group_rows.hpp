#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "manager/records.hpp"

namespace kvcore {

// A row as one group's kernels see it: its slots count only the blocks that it lists.
struct GroupRow {
  const BlockId* first = nullptr;
  std::uint32_t start = 0;
  std::uint32_t end = 0;
  std::uint32_t blocks = 0;
  std::uint32_t gone = 0;  // blocks that have left its window
  std::uint64_t version = 0;
  bool samples = false;
  std::span<const Row::Output> outputs;  // of a recurrent group

  [[nodiscard]] const BlockId* ids() const noexcept { return first; }
  [[nodiscard]] std::uint64_t stamp() const noexcept { return version; }
  [[nodiscard]] std::uint32_t skipped() const noexcept { return gone; }
};

class GroupRows {
 public:
  GroupRows(const Step& step, const Lanes& lanes, std::uint32_t group, std::uint32_t block_size);

  [[nodiscard]] StepShape shape() const noexcept;
  [[nodiscard]] std::span<const GroupRow> list();

 private:
  [[nodiscard]] std::uint32_t gone(const Row& row) const noexcept;
  const BlockId* ids_of(const Row& row, std::uint32_t skipped);

  const Step& step_;
  const Lanes& lanes_;
  std::uint32_t block_size_;
  std::uint32_t lane_;
  std::uint32_t sinks_;  // their lane
  std::vector<GroupRow> rows_;
  std::vector<BlockId> joined_;  // sinks and windows
};

}  // namespace kvcore
