#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "manager/sequence.hpp"

namespace kvcore {

// How kernels see a group's blocks. Each block is `per_block` pages of `page_size` tokens. Of each
// page they have the tokens [first, first + stripe), and one slot for every `compression` of those.
struct Geometry {
  std::uint32_t page_size;
  std::uint32_t per_block = 1;
  std::uint32_t stripe = page_size;
  std::uint32_t first = 0;
  std::uint32_t compression = 1;

  [[nodiscard]] bool has_every_token() const noexcept {
    return stripe == page_size && compression == 1;
  }
  [[nodiscard]] bool is_whole() const noexcept { return has_every_token() && per_block == 1; }
  [[nodiscard]] std::uint32_t page_slots() const noexcept { return stripe / compression; }
  // The slots that so many tokens have filled, from the start of a page on.
  [[nodiscard]] std::uint32_t slots(std::uint32_t tokens) const noexcept {
    if (has_every_token()) return tokens;
    const std::uint32_t last = std::clamp(tokens % page_size, first, first + stripe) - first;
    return ((tokens / page_size * stripe) + last) / compression;
  }
  // The pages that so many slots take.
  [[nodiscard]] std::uint32_t pages(std::uint32_t slots) const noexcept {
    return (slots + page_slots() - 1) / page_slots();
  }
};

// A row as one group's kernels see it. Its tokens and slots count from the first page that it
// lists.
struct GroupRow {
  const BlockId* first = nullptr;  // the blocks that its pages are in
  std::uint32_t start = 0;         // tokens, with those that have no slot
  std::uint32_t end = 0;           // slots
  std::uint32_t blocks = 0;        // its entries in the dense table, which are pages
  std::uint32_t spare = 0;         // those of them that lie beyond its slots
  std::uint32_t tokens = 0;        // with those that have no slot
  std::uint32_t gone = 0;          // pages that have left its window
  std::uint32_t per_block = 1;     // pages
  std::uint32_t offset = 0;        // the pages of first[0] that it does not list
  std::uint64_t version = 0;
  bool samples = false;
  std::span<const Row::Output> outputs;  // of a recurrent group

  [[nodiscard]] const BlockId* ids() const noexcept { return first; }
  [[nodiscard]] BlockId page(std::uint32_t index) const noexcept {
    index += offset;
    return (first[index / per_block] * static_cast<BlockId>(per_block)) +
           static_cast<BlockId>(index % per_block);
  }
  [[nodiscard]] std::uint64_t stamp() const noexcept { return version; }
  [[nodiscard]] std::uint32_t skipped() const noexcept { return gone; }
  [[nodiscard]] std::uint32_t count() const noexcept { return tokens; }
  [[nodiscard]] std::uint32_t pages() const noexcept { return blocks - spare; }
};

// A step's rows as one group's kernels see them: a window lists only its sinks and the pages in
// reach, and a recurrent group only the state that the row starts from.
class GroupRows {
 public:
  GroupRows(const Step& step, const Lanes& lanes, std::uint32_t group, Geometry geometry);

  [[nodiscard]] StepShape shape() const noexcept;
  [[nodiscard]] std::span<const GroupRow> list();

 private:
  [[nodiscard]] GroupRow measure(const Row& row) const noexcept;
  void find_pages(const Row& row, GroupRow& seen);

  const Step& step_;
  const Lanes& lanes_;
  Geometry geometry_;
  Lane paged_;  // the group's lane, counted in pages
  std::uint32_t lane_;
  std::uint32_t sinks_;  // their lane
  std::vector<GroupRow> rows_;
  std::vector<Row::Output> lent_;  // the outputs of the rows that borrow their states
  std::vector<BlockId> joined_;    // the pages of sinks and windows
};

}  // namespace kvcore
