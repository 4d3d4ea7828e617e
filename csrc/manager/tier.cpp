#include "manager/tier.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "containers/fail.hpp"
#include "index/lanes.hpp"

namespace kvcore {
namespace {

constexpr auto kBad = ErrorKind::kArgument;
constexpr std::uint64_t kMaxSize = std::uint64_t{1} << 56U;

std::vector<std::uint64_t> sizes_of(const TierOptions& tier, std::span<const GroupOptions> groups) {
  std::vector<std::uint64_t> sizes;
  for (const GroupOptions& group : groups) {
    for (const CodecOptions& codec : tier.codecs) {
      if (codec.size > kMaxSize / group.size) {
        fail(kBad, "tier '", tier.name, "': a block of codec '", codec.name, "' would exceed ",
             kMaxSize);
      }
      sizes.push_back(codec.size * group.size);
    }
  }
  return sizes;
}

// Each group sees the device as a plain array.
std::uint64_t device_slab(const ManagerOptions& options) {
  std::uint64_t slab = 1;
  for (const GroupOptions& group : options.groups) {
    slab = std::lcm(slab, std::uint64_t{group.size});
    if (slab > options.num_blocks) {
      fail(kBad, "num_blocks is ", options.num_blocks,
           " but a slab, the least common multiple of "
           "the groups' sizes, has at least ",
           slab, "; pad the sizes or raise num_blocks");
    }
  }
  return slab;
}

// Whole blocks of the default codec, and as few as leave no other class wasting over an eighth:
// large slabs seldom empty, so they would keep memory from the other classes.
std::uint64_t slab_size_of(const TierOptions& tier, std::span<const std::uint64_t> sizes) {
  const std::uint64_t unit = tier.codecs[0].size;
  const std::uint64_t least = (std::ranges::max(sizes) + unit - 1) / unit * unit;
  for (std::uint64_t slab = least; slab <= std::min(16 * least, tier.size / tier.domains);
       slab += std::max(unit, least / 16 / unit * unit)) {
    const auto fits = [=](std::uint64_t size) { return slab % size <= slab / 8; };
    if (std::ranges::all_of(sizes, fits)) return slab;
  }
  return least;
}

std::vector<std::uint32_t> blocks_per_slab(const TierOptions& tier,
                                           std::span<const std::uint64_t> sizes,
                                           std::uint64_t slab_size) {
  if (tier.size / slab_size < tier.domains) {
    fail(kBad, "tier '", tier.name, "' has a size of ", tier.size, " but needs ",
         slab_size * tier.domains, ", to have room for a block of each codec",
         sizes.size() > tier.codecs.size() ? " and group" : "",
         tier.domains > 1 ? " in each domain" : "");
  }
  std::vector<std::uint32_t> per_slab;
  for (const std::uint64_t size : sizes) {
    const std::uint64_t blocks = tier.size / slab_size * (slab_size / size);
    if (blocks > kMaxBlocks) {
      fail(kBad, "tier '", tier.name, "' would have ", blocks, " blocks of codec '",
           tier.codecs[per_slab.size() % tier.codecs.size()].name, "'; the most is ", kMaxBlocks);
    }
    per_slab.push_back(static_cast<std::uint32_t>(slab_size / size));
  }
  return per_slab;
}

void check_range(const TierOptions& tier, const std::string& what, std::uint64_t value,
                 std::uint64_t most) {
  if (value == 0 || value > most) {
    fail(kBad, "tier '", tier.name, "': ", what, " is ", value, " but must be from 1 to ", most);
  }
}

void check(const TierOptions& tier) {
  if (tier.name.empty()) fail(kBad, "a tier has no name");
  check_range(tier, "the size", tier.size, kMaxSize);
  check_range(tier, "the number of domains", tier.domains, kMaxDomains);
  check_range(tier, "the number of codecs", tier.codecs.size(), kMaxCodecs);
  for (const CodecOptions& codec : tier.codecs) {
    check_range(tier, compose("the size of codec '", codec.name, "'"), codec.size, kMaxSize);
    if (std::ranges::count(tier.codecs, codec.name, &CodecOptions::name) > 1) {
      fail(kBad, "tier '", tier.name, "' has two codecs named '", codec.name, "'");
    }
  }
}

}  // namespace

Tier::Tier(TierOptions checked, std::span<const GroupOptions> groups, std::uint64_t slab)
    : options(std::move(checked)),
      sizes(sizes_of(options, groups)),
      slab_size(slab > 0 ? slab : slab_size_of(options, sizes)),
      per_slab(blocks_per_slab(options, sizes, slab_size)),
      exact_codec(codec_named("none")),
      arena(static_cast<std::uint32_t>(options.size / slab_size), per_slab, options.domains) {}

std::uint32_t Tier::codec_named(std::string_view name) const noexcept {
  const auto found = std::ranges::find(options.codecs, name, &CodecOptions::name);
  return found == options.codecs.end() ? kNone
                                       : static_cast<std::uint32_t>(found - options.codecs.begin());
}

std::uint64_t Tier::units(std::uint32_t (Arena::*count)(std::uint32_t)
                              const noexcept) const noexcept {
  std::uint64_t total = 0;
  for (std::uint32_t each = 0; each < sizes.size(); ++each) {
    total +=
        (arena.*count)(each) * (sizes[each] / options.codecs[each % options.codecs.size()].size);
  }
  return total;
}

std::uint64_t Tier::unused() const noexcept {
  if (sizes.size() == options.codecs.size() && sizes[0] == options.codecs[0].size)
    return arena.available();
  std::uint64_t size = arena.slabs() * slab_size;
  for (std::uint32_t each = 0; each < sizes.size(); ++each)
    size -= arena.allocated(each) * sizes[each];
  return size / options.codecs[0].size;
}

std::uint32_t Tier::same_domain(const Traits& traits, Blocks blocks) const noexcept {
  if (options.domains == 1) return static_cast<std::uint32_t>(blocks.size());
  const std::uint32_t own = class_of(traits);
  const std::uint32_t domain = arena.domain_of(blocks[0], own);
  const auto other = std::ranges::find_if(
      blocks, [&](BlockId block) { return arena.domain_of(block, own) != domain; });
  return static_cast<std::uint32_t>(other - blocks.begin());
}

std::vector<Tier> make_tiers(const ManagerOptions& options) {
  if (options.num_blocks == 0 || options.num_blocks > kMaxBlocks) {
    fail(kBad, "num_blocks is ", options.num_blocks, " but must be from 1 to ", kMaxBlocks);
  }
  if (options.tiers.size() >= kMaxTiers) {
    fail(kBad, "there are ", options.tiers.size(), " tiers; the most is ", kMaxTiers - 1);
  }
  if (!Lanes(options.groups, options.block_size).are_plain() && options.domains > 1) {
    fail(kBad, "a pool with layer groups cannot have domains");
  }
  std::vector<Tier> tiers;
  const auto add = [&](const TierOptions& tier) {
    check(tier);
    if (std::ranges::any_of(tiers,
                            [&](const Tier& each) { return each.options.name == tier.name; })) {
      fail(kBad, "two tiers are named '", tier.name, "'; the pool itself is 'device'");
    }
    tiers.emplace_back(tier, options.groups, tiers.empty() ? device_slab(options) : 0);
  };
  add({.name = "device", .size = options.num_blocks, .domains = options.domains});
  std::ranges::for_each(options.tiers, add);
  return tiers;
}

}  // namespace kvcore
