#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <vector>

#include "alloc/bitmap.hpp"
#include "kvcore/types.hpp"

namespace kvcore {

// The allocator proper. It trusts its callers and has no lock: BlockAllocator adds both for the
// public, and the manager has its own.
class Arena {
 public:
  static constexpr std::uint32_t kAnywhere = UINT32_MAX;

  // A slab holds `per_slab[c]` blocks of size class c. There is at least one slab for each domain.
  Arena(std::uint32_t slabs, std::span<const std::uint32_t> per_slab, std::uint32_t domains);

  // Ids of the class run from 0 to one below this.
  [[nodiscard]] std::uint32_t id_bound(std::uint32_t size_class) const noexcept {
    return slab_count_ * classes_[size_class].per_slab;
  }
  [[nodiscard]] std::uint32_t available(std::uint32_t size_class = 0,
                                        std::uint32_t domain = kAnywhere) const noexcept;
  [[nodiscard]] std::uint32_t domain_of(BlockId block, std::uint32_t size_class) const noexcept;

  [[nodiscard]] bool is_allocated(BlockId block, std::uint32_t size_class = 0) const noexcept {
    const SizeClass& sized = classes_[size_class];
    const auto id = static_cast<std::uint32_t>(block);
    return id < id_bound(size_class) && !sized.free.contains(id) &&
           (slabs_.empty() || slabs_[id / sized.per_slab].size_class == size_class);
  }

  // Of an allocated block.
  [[nodiscard]] std::uint32_t references(BlockId block,
                                         std::uint32_t size_class = 0) const noexcept {
    const SizeClass& sized = classes_[size_class];
    return sized.shared == 0 ? 1 : 1 + sized.extra.get()[block];
  }

  // --- For size classes that share the arena ---
  //
  // An allocated block is held unless its owner has marked it idle, which says that it could be
  // freed on demand. A slab is busy while it has a held block.

  void mark_idle(Blocks blocks, std::uint32_t size_class, bool is_idle) noexcept;
  [[nodiscard]] std::uint32_t slabs() const noexcept { return slab_count_; }
  [[nodiscard]] std::uint32_t per_slab(std::uint32_t size_class) const noexcept {
    return classes_[size_class].per_slab;
  }
  [[nodiscard]] std::uint32_t allocated(std::uint32_t size_class) const noexcept {
    return (classes_[size_class].slabs * per_slab(size_class)) - gaps(size_class);
  }
  // The fewest slabs that would take the class's blocks.
  [[nodiscard]] std::uint32_t packed_slabs(std::uint32_t size_class) const noexcept {
    return (allocated(size_class) + per_slab(size_class) - 1) / per_slab(size_class);
  }
  [[nodiscard]] std::uint32_t idle(std::uint32_t size_class) const noexcept {
    return classes_[size_class].idle;
  }
  [[nodiscard]] std::uint32_t held(std::uint32_t size_class) const noexcept {
    return allocated(size_class) - idle(size_class);
  }
  // The free blocks of the slabs that serve the class.
  [[nodiscard]] std::uint32_t gaps(std::uint32_t size_class) const noexcept;
  // These three need more than one class.
  [[nodiscard]] std::uint32_t empty_slabs() const noexcept;
  [[nodiscard]] std::uint32_t busy_slabs(std::uint32_t size_class) const noexcept {
    return classes_[size_class].busy;
  }
  [[nodiscard]] std::uint32_t held_in(std::uint32_t slab) const noexcept {
    return slabs_[slab].used - slabs_[slab].idle;
  }

  // An allocated block that takes another id, with its references.
  struct NewId {
    BlockId source = 0;
    BlockId target = 0;  // free, or the source of another
    std::uint32_t references = 0;
    bool is_idle = false;
  };
  void move(std::span<const NewId> moves, std::uint32_t size_class) noexcept;

  // --- Allocating ---

  // Allocates this very block. It must be free, or in a slab that serves no class.
  void place(BlockId block, std::uint32_t references, std::uint32_t size_class) noexcept;

  // Needs available(size_class, domain) >= out.size().
  void allocate(std::span<BlockId> out, std::uint32_t size_class = 0,
                std::uint32_t domain = kAnywhere) noexcept;

  void retain(Blocks blocks, std::uint32_t size_class = 0) noexcept;
  void free(Blocks blocks, std::uint32_t size_class = 0) noexcept;

  // As free(), for untrusted ids. Returns the first that has no reference to drop, having changed
  // nothing, or null.
  [[nodiscard]] const BlockId* try_free(Blocks blocks, std::uint32_t size_class) noexcept;

  void check() const;

 private:
  struct FreeMemory {
    void operator()(void* memory) const noexcept { std::free(memory); }
  };
  struct SizeClass {
    std::uint32_t per_slab;
    std::uint32_t slabs = 0;             // that serve it
    std::uint32_t busy = 0;              // of those
    std::uint32_t idle = 0;              // blocks
    Bitmap free;                         // the free blocks of the slabs that serve this class
    std::vector<std::uint32_t> free_in;  // how many, for each domain
    std::uint64_t shared = 0;            // the sum of `extra`
    // References beyond the first. Zero pages take no memory until a block in them is shared.
    std::unique_ptr<std::uint32_t, FreeMemory> extra;
  };
  struct Slab {
    std::uint32_t size_class = kAnywhere;  // kAnywhere exactly when used == 0
    std::uint32_t used = 0;
    std::uint32_t idle = 0;
  };
  // Of ids or of slabs.
  struct Range {
    std::uint32_t begin = 0;
    std::uint32_t end = 0;
    [[nodiscard]] std::uint32_t size() const noexcept { return end - begin; }
  };

  // Calls visit(ids, domain) for each stretch of consecutive ids within a domain.
  template <class Visit>
  void for_each_stretch(Blocks blocks, std::uint32_t size_class, Visit visit) const noexcept;
  // Calls change(slab, its number of these ids) and recounts the busy slabs. Returns the slabs.
  template <class Change>
  Range change_slabs(Range ids, SizeClass& sized, Change change) noexcept;

  [[nodiscard]] std::uint32_t first_slab(std::uint32_t domain) const noexcept;
  [[nodiscard]] std::uint32_t domain_of_slab(std::uint32_t slab) const noexcept;
  [[nodiscard]] bool is_plain() const noexcept { return slabs_.empty() && domains_ == 1; }
  void search_and_allocate(std::span<BlockId> out, std::uint32_t size_class,
                           std::uint32_t domain) noexcept;
  [[nodiscard]] const BlockId* first_fault(Blocks blocks, std::uint32_t size_class) noexcept;
  void free_one(BlockId block, std::uint32_t size_class) noexcept;
  void open_slabs(Range slabs, std::uint32_t size_class, std::uint32_t domain) noexcept;
  void close_slabs(Range slabs, SizeClass& sized, std::uint32_t domain) noexcept;
  void count_taken(Blocks blocks, std::uint32_t size_class) noexcept;
  void count_freed(Blocks blocks, std::uint32_t size_class) noexcept;
  void return_to_slabs(Blocks blocks, std::uint32_t size_class) noexcept;

  std::uint32_t slab_count_;
  std::uint32_t domains_;
  std::vector<SizeClass> classes_;
  // A lone size class has nobody to return slabs to. It keeps them all, and these stay empty.
  std::vector<Slab> slabs_;
  Bitmap empty_slabs_;
  std::vector<std::uint32_t> empty_in_;  // for each domain
};

}  // namespace kvcore
