#pragma once

#include <cstdint>
#include <unordered_map>

#include "containers/fail.hpp"
#include "kvcore/types.hpp"

namespace kvcore {

// The ids that are in a PrefixIndex. They are the caller's, so they may be sparse.
class IdSet {
 public:
  [[nodiscard]] std::uint32_t size() const noexcept { return size_; }

  // Adds them all, or throws and adds none.
  void insert(Blocks blocks) {
    std::size_t done = 0;
    try {
      std::uint64_t* word = nullptr;
      for (; done < blocks.size(); ++done, ++size_) {
        const BlockId block = blocks[done];
        if (word == nullptr || block / 64 != blocks[done - 1] / 64) word = &words_[block / 64];
        if ((*word & bit(block)) != 0) {
          fail(ErrorKind::kArgument, "block ", block,
               " already stands for other tokens; evict it before using its id again");
        }
        *word |= bit(block);
      }
    } catch (...) {
      erase(blocks.first(done));
      throw;
    }
  }

  void erase(Blocks blocks) noexcept {
    for (std::size_t i = 0; i < blocks.size();) {
      const auto word = words_.find(blocks[i] / 64);
      for (; i < blocks.size() && blocks[i] / 64 == word->first; ++i)
        word->second &= ~bit(blocks[i]);
      if (word->second == 0) words_.erase(word);
    }
    size_ -= static_cast<std::uint32_t>(blocks.size());
  }

  [[nodiscard]] bool contains(BlockId block) const {
    const auto word = words_.find(block / 64);
    return word != words_.end() && (word->second & bit(block)) != 0;
  }

 private:
  static std::uint64_t bit(BlockId block) noexcept {
    return std::uint64_t{1} << (static_cast<std::uint32_t>(block) % 64);
  }

  std::unordered_map<BlockId, std::uint64_t> words_;
  std::uint32_t size_ = 0;
};

}  // namespace kvcore
