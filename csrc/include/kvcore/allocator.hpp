// A slab allocator of block ids. It knows no tokens and owns no KV bytes.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kvcore/types.hpp"

namespace kvcore {

// The arena is measured in units, and a block of size class c takes `sizes[c]` of them. Block b of
// that class starts at unit b * sizes[c], so each class sees the arena as a plain array.
struct ArenaOptions {
  std::uint32_t units = 0;  // a whole number of slabs
  std::vector<std::uint32_t> sizes = {1};
  std::uint32_t slab_size = 0;  // a common multiple of the sizes; 0 takes the least
  std::uint32_t domains = 1;    // consecutive slabs, in parts that differ by at most one slab
};

struct AllocateOptions {
  std::uint32_t size_class = 0;
  // None: anywhere. One: a home domain. Several: block i goes to domains[i % domains.size()].
  std::span<const std::uint32_t> domains;
  bool spill = false;  // may blocks go elsewhere when their domain is full?
};

// Thread-safe. A slab serves one size class at a time and returns to the arena when it is empty.
class BlockAllocator {
 public:
  explicit BlockAllocator(const ArenaOptions& options);
  ~BlockAllocator();
  BlockAllocator(const BlockAllocator&) = delete;
  BlockAllocator& operator=(const BlockAllocator&) = delete;

  // Fills `out` with blocks that have one reference each, adjacent where possible. Returns false,
  // and takes nothing, if there are too few.
  [[nodiscard]] bool allocate(std::span<BlockId> out, const AllocateOptions& wanted = {});

  // Add or drop one reference for each entry; a block with none is free. If any entry is not
  // allocated, they throw and change nothing.
  void retain(Blocks blocks, std::uint32_t size_class = 0);
  void free(Blocks blocks, std::uint32_t size_class = 0);

  // 0 for a free block.
  [[nodiscard]] std::uint32_t references(BlockId block, std::uint32_t size_class = 0) const;
  [[nodiscard]] std::uint32_t domain_of(BlockId block, std::uint32_t size_class = 0) const;

  // Blocks of this class that could be allocated now, anywhere or in one domain.
  [[nodiscard]] std::uint32_t available(std::uint32_t size_class = 0) const;
  [[nodiscard]] std::uint32_t available(std::uint32_t size_class, std::uint32_t domain) const;

  [[nodiscard]] const ArenaOptions& options() const noexcept;

  // A full audit. Throws ErrorKind::kInvariant on the first fault.
  void check() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kvcore
