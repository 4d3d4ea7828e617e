// Linked with --wrap for each of the C functions below.
#include "heap.hpp"

#include <cstddef>
#include <new>

namespace simulation {
namespace {

thread_local std::uint32_t countdown = 0;
thread_local bool is_lasting = false;
thread_local std::uint64_t failed = 0;
thread_local std::int64_t live = 0;

bool fails() noexcept {
  if (countdown == 0 || --countdown > 0) return false;
  countdown = is_lasting ? 1 : 0;
  ++failed;
  return true;
}

void* counted(void* memory) noexcept {
  live += memory != nullptr ? 1 : 0;
  return memory;
}

void* or_throw(void* memory) {
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

}  // namespace

Shortage::Shortage(std::uint32_t nth, bool lasts) noexcept {
  countdown = nth;
  is_lasting = lasts;
}
Shortage::~Shortage() { countdown = 0; }

std::uint64_t failed_allocations() noexcept { return failed; }
std::int64_t live_allocations() noexcept { return live; }

extern "C" {
void* __real_malloc(std::size_t size);
void* __real_calloc(std::size_t count, std::size_t size);
void* __real_aligned_alloc(std::size_t alignment, std::size_t size);
void* __real_realloc(void* memory, std::size_t size);
void __real_free(void* memory);

void* __wrap_malloc(std::size_t size) { return fails() ? nullptr : counted(__real_malloc(size)); }
void* __wrap_calloc(std::size_t count, std::size_t size) {
  return fails() ? nullptr : counted(__real_calloc(count, size));
}
void* __wrap_aligned_alloc(std::size_t alignment, std::size_t size) {
  return fails() ? nullptr : counted(__real_aligned_alloc(alignment, size));
}
void* __wrap_realloc(void* memory, std::size_t size) {
  if (memory == nullptr) return __wrap_malloc(size);
  return fails() ? nullptr : __real_realloc(memory, size);
}
void __wrap_free(void* memory) {
  live -= memory != nullptr ? 1 : 0;
  __real_free(memory);
}
}

}  // namespace simulation

using namespace simulation;

void* operator new(std::size_t size) { return or_throw(__wrap_malloc(size)); }
void* operator new[](std::size_t size) { return or_throw(__wrap_malloc(size)); }
void* operator new(std::size_t size, const std::nothrow_t&) noexcept { return __wrap_malloc(size); }
void* operator new(std::size_t size, std::align_val_t alignment) {
  const auto unit = static_cast<std::size_t>(alignment);
  return or_throw(__wrap_aligned_alloc(unit, (size + unit - 1) / unit * unit));
}
void operator delete(void* memory) noexcept { __wrap_free(memory); }
void operator delete(void* memory, std::size_t) noexcept { __wrap_free(memory); }
void operator delete[](void* memory) noexcept { __wrap_free(memory); }
void operator delete[](void* memory, std::size_t) noexcept { __wrap_free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { __wrap_free(memory); }
void operator delete(void* memory, std::size_t, std::align_val_t) noexcept { __wrap_free(memory); }
