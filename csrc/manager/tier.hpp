#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "alloc/arena.hpp"
#include "containers/pool.hpp"
#include "index/run.hpp"
#include "kvcore/manager.hpp"

namespace kvcore {

// A tier's slabs, and how the blocks of each group and codec lie in them.
struct Tier {
  // `slab` is 0 unless kernels read the tier.
  Tier(TierOptions checked, std::span<const GroupOptions> groups, std::uint64_t slab);

  [[nodiscard]] std::uint32_t class_of(const Traits& traits) const noexcept {
    return (traits.group * static_cast<std::uint32_t>(options.codecs.size())) + traits.codec;
  }
  [[nodiscard]] std::uint64_t offset(const Traits& traits, BlockId block) const noexcept {
    const auto id = static_cast<std::uint32_t>(block);
    const std::uint32_t own = class_of(traits);
    return ((id / per_slab[own]) * slab_size) + ((id % per_slab[own]) * sizes[own]);
  }
  // kNone if it has no such codec.
  [[nodiscard]] std::uint32_t codec_named(std::string_view name) const noexcept;
  // How many of the first blocks are in one domain.
  [[nodiscard]] std::uint32_t same_domain(const Traits& traits, Blocks blocks) const noexcept;

  // In units of the default codec.
  [[nodiscard]] std::uint64_t capacity() const noexcept {
    return arena.slabs() * slab_size / options.codecs[0].size;
  }
  // The units of the blocks that `count` gives for each size class.
  [[nodiscard]] std::uint64_t units(std::uint32_t (Arena::*count)(std::uint32_t)
                                        const noexcept) const noexcept;
  // The same as capacity(), of what no block takes.
  [[nodiscard]] std::uint64_t unused() const noexcept;

  TierOptions options;
  std::vector<std::uint64_t> sizes;  // for each size class
  std::uint64_t slab_size;
  std::vector<std::uint32_t> per_slab;  // likewise
  std::uint32_t exact_codec;            // or kNone
  Arena arena;
  TierStats totals;
};

// The device, then the lower tiers. Throws if the options are impossible.
std::vector<Tier> make_tiers(const ManagerOptions& options);

}  // namespace kvcore
