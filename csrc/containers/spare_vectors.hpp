#pragma once

#include <array>
#include <cstddef>
#include <utility>
#include <vector>

namespace kvcore {

// Keeps the memory of a few vectors that have been used, for the next. Above a kilobyte, malloc
// searches a heap that is mostly cold, and takes longer than filling the vector does.
template <class T>
class SpareVectors {
 public:
  // An empty one.
  [[nodiscard]] std::vector<T> take() noexcept {
    return count_ > 0 ? std::move(spare_[--count_]) : std::vector<T>();
  }
  void give(std::vector<T>&& used) noexcept {
    if (count_ == spare_.size() || used.capacity() == 0 || used.capacity() > kMostItems) return;
    used.clear();
    spare_[count_++] = std::move(used);
  }

 private:
  static constexpr std::size_t kMostItems = 8192;

  std::array<std::vector<T>, 32> spare_;
  std::size_t count_ = 0;
};

}  // namespace kvcore
