#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "manager/sequence.hpp"

namespace kvcore {

// The slots [first, first + size) of every block.
struct Stripe {
  std::uint32_t block_size;
  std::uint32_t size;
  std::uint32_t first = 0;

  [[nodiscard]] bool is_whole() const noexcept { return size == block_size; }
  // How many of a sequence's first tokens it has.
  [[nodiscard]] std::uint32_t count(std::uint32_t tokens) const noexcept {
    return (tokens / block_size * size) +
           (std::clamp(tokens % block_size, first, first + size) - first);
  }
  [[nodiscard]] std::uint32_t blocks(std::uint32_t tokens) const noexcept {
    return (count(tokens) + size - 1) / size;
  }
};

// A row as one group's kernels see it in one stripe: its slots count only the blocks that it lists.
struct GroupRow {
  const BlockId* first = nullptr;
  std::uint32_t start = 0;  // among the slots of all stripes
  std::uint32_t end = 0;
  std::uint32_t blocks = 0;
  std::uint32_t spare = 0;   // those of them that lie beyond its slots
  std::uint32_t tokens = 0;  // with those of other stripes
  std::uint32_t gone = 0;    // blocks that have left its window
  std::uint64_t version = 0;
  bool samples = false;
  std::span<const Row::Output> outputs;  // of a recurrent group

  [[nodiscard]] const BlockId* ids() const noexcept { return first; }
  [[nodiscard]] std::uint64_t stamp() const noexcept { return version; }
  [[nodiscard]] std::uint32_t skipped() const noexcept { return gone; }
  [[nodiscard]] std::uint32_t count() const noexcept { return tokens; }
  [[nodiscard]] std::uint32_t pages() const noexcept { return blocks - spare; }
};

// Adds a row's count of tokens and its entry of kSeqLens to the shape's lengths.
inline void add_lengths(StepShape& shape, std::uint32_t tokens, std::uint32_t length) noexcept {
  shape.max_query_len = std::max(shape.max_query_len, tokens);
  shape.max_seq_len = std::max(shape.max_seq_len, length);
  shape.context += length;
}

// A step's rows as one group's kernels see them: a window lists only its sinks and the blocks in
// reach, and a recurrent group only the state that the row starts from.
class GroupRows {
 public:
  GroupRows(const Step& step, const Lanes& lanes, std::uint32_t group, Stripe stripe);

  [[nodiscard]] StepShape shape() const noexcept;
  [[nodiscard]] std::span<const GroupRow> list();

 private:
  [[nodiscard]] std::uint32_t gone(const Row& row) const noexcept;
  [[nodiscard]] std::uint32_t length(const Row& row, std::uint32_t skipped) const noexcept;
  [[nodiscard]] std::uint32_t spare(const Row& row) const noexcept;
  [[nodiscard]] std::uint32_t listed(const Row& row, std::uint32_t skipped) const noexcept;
  const BlockId* ids_of(const Row& row, std::uint32_t skipped);

  const Step& step_;
  const Lanes& lanes_;
  Stripe stripe_;
  std::uint32_t lane_;
  std::uint32_t sinks_;  // their lane
  std::vector<GroupRow> rows_;
  std::vector<BlockId> joined_;  // sinks and windows
};

}  // namespace kvcore
