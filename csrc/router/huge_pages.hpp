#pragma once

#include <cstddef>
#include <new>

#if __has_include(<sys/mman.h>)
#include <sys/mman.h>
#endif

namespace kvcore::router {

// An allocator that asks for huge pages where an array fills one. Random access to a large table
// otherwise spends most of its time on page faults and TLB misses.
template <class T>
struct HugePages {
  using value_type = T;
  static constexpr std::size_t kPage = std::size_t{2} << 20U;

  static std::align_val_t alignment(std::size_t count) noexcept {
    return std::align_val_t{count * sizeof(T) < kPage ? alignof(T) : kPage};
  }

  T* allocate(std::size_t count) {
    void* memory = ::operator new(count * sizeof(T), alignment(count));
#ifdef MADV_HUGEPAGE
    if (count * sizeof(T) >= kPage) madvise(memory, count * sizeof(T), MADV_HUGEPAGE);
#endif
    return static_cast<T*>(memory);
  }

  void deallocate(T* items, std::size_t count) noexcept {
    ::operator delete(items, alignment(count));
  }

  friend bool operator==(HugePages, HugePages) = default;
};

}  // namespace kvcore::router
