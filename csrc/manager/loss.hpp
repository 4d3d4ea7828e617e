#pragma once

#include <algorithm>
#include <cstdint>

#include "containers/pool.hpp"
#include "kvcore/tiers.hpp"

namespace kvcore {

// Which of a sequence's blocks are not exact. All that follows a lossy block derives from it.
struct Loss {
  std::uint32_t begin = kNone;
  std::uint32_t quantized_end = 0;  // blocks from `begin` to here may have been quantized

  [[nodiscard]] bool is_any() const noexcept { return begin != kNone; }
  [[nodiscard]] Fidelity at(std::uint32_t position) const noexcept {
    if (position < begin) return Fidelity::kExact;
    return position < quantized_end ? Fidelity::kQuantized : Fidelity::kDerived;
  }
  // The next position at which that changes.
  [[nodiscard]] std::uint32_t change_after(std::uint32_t position) const noexcept {
    if (position < begin) return begin;
    return position < quantized_end ? quantized_end : kNone;
  }
  void add(Fidelity fidelity, std::uint32_t from, std::uint32_t to) noexcept {
    if (fidelity != Fidelity::kExact) begin = std::min(begin, from);
    if (fidelity == Fidelity::kQuantized) quantized_end = std::max(quantized_end, to);
  }
  void cut(std::uint32_t keep) noexcept {
    *this = keep <= begin ? Loss() : Loss{begin, std::min(quantized_end, keep)};
  }
};

}  // namespace kvcore
