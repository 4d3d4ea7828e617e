#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <span>
#include <type_traits>
#include <utility>

#include "containers/heap.hpp"
#include "kvcore/types.hpp"

namespace kvcore {

// An array of up to kMaxCount integers. Unlike std::vector it grows without initialising, drops
// from either end in constant time, and can share its storage with slices of itself.
//
// Shared items never change: a slice has no room to grow, and a buffer that is truncated into its
// slices gives up its room, so either moves before it is written to. Writing through operator[], or
// erase(), is only for buffers that are never sliced.
//
// Its storage is from malloc, or from a heap that it was given, and then from that one as long as
// there is room.
template <class T>
class Buffer {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  Buffer() = default;
  explicit Buffer(std::span<const T> items) { append(items); }
  // Empty, with room for `room` items.
  Buffer(Heap& heap, std::size_t room) {
    if (room > kMaxCount || !move_to(&heap, room)) throw std::bad_alloc();
  }
  Buffer(Heap& heap, std::span<const T> items) : Buffer(heap, items.size()) { append(items); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  Buffer(Buffer&& other) noexcept { swap(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    Buffer(std::move(other)).swap(*this);
    return *this;
  }
  ~Buffer() {
    if (data_ == nullptr) return;
    if (!is_slice_) header()->orphaned = true;
    if (--header()->owners > 0) return;
    header()->in_heap ? heap()->free(header()) : std::free(header());
  }

  [[nodiscard]] std::uint32_t size() const noexcept { return size_; }
  [[nodiscard]] bool has_room(std::size_t size) const noexcept { return size <= room_; }
  [[nodiscard]] T* data() noexcept { return data_; }
  [[nodiscard]] const T* data() const noexcept { return data_; }
  T& operator[](std::size_t i) noexcept { return data_[i]; }
  const T& operator[](std::size_t i) const noexcept { return data_[i]; }
  [[nodiscard]] std::span<const T> view() const noexcept { return {data_, size_}; }

  // Starts to load what reading its last `count` items and then freeing it will touch.
  void prefetch(std::size_t count) const noexcept {
    __builtin_prefetch(header());
    for (std::size_t back = 0; back <= std::min<std::size_t>(count, size_); back += 64 / sizeof(T))
      __builtin_prefetch(data_ + size_ - back);
  }

  // After this, growing to `size` does not throw.
  void reserve(std::size_t size) {
    if (size > room_) [[unlikely]]
      grow(size);
  }

  // Returns the new, uninitialised items.
  T* extend(std::size_t count) {
    reserve(size_ + count);
    size_ += static_cast<std::uint32_t>(count);
    return data_ + size_ - count;
  }

  // Needs room.
  void push(T item) noexcept { data_[size_++] = item; }

  void append(std::span<const T> items) {
    if (items.size() == 1) return void(*extend(1) = items[0]);
    if (!items.empty()) std::memcpy(extend(items.size()), items.data(), items.size_bytes());
  }

  void truncate(std::uint32_t size) noexcept {
    if (size < size_ && is_shared() && front_ + size < header()->sliced_end) room_ = size;
    size_ = size;
  }

  void drop_front(std::uint32_t count) noexcept {
    data_ += count;
    front_ += count;
    size_ -= count;
    room_ -= count;
  }

  void erase(std::uint32_t begin, std::uint32_t end) noexcept {
    std::copy(data_ + end, data_ + size_, data_ + begin);
    size_ -= end - begin;
  }

  // Items [begin, end), which must not be empty, without a copy.
  [[nodiscard]] Buffer slice(std::size_t begin, std::size_t end) const noexcept {
    Buffer part;
    part.data_ = data_ + begin;
    part.front_ = front_ + static_cast<std::uint32_t>(begin);
    part.size_ = part.room_ = static_cast<std::uint32_t>(end - begin);
    part.is_slice_ = true;
    part.note_end();
    ++header()->owners;
    return part;
  }

  // Is this a slice of `whole` that ends at its item `index`?
  [[nodiscard]] bool ends_at(const Buffer& whole, std::size_t index) const noexcept {
    return data_ != nullptr && header() == whole.header() && data_ + size_ == whole.data_ + index;
  }

  // Takes the next items of the buffer that this is a slice of.
  void widen(std::size_t count) noexcept {
    room_ = size_ += static_cast<std::uint32_t>(count);
    note_end();
  }

  // Returns the first `count` items, and keeps the rest.
  [[nodiscard]] Buffer split(std::uint32_t count) noexcept {
    Buffer head = slice(0, count);
    *this = slice(count, size_);
    // Only the smaller part is copied, so that splitting near an end is cheap.
    (head.size_ < size_ ? head : *this).shrink();
    if (!head.is_shared()) head.shrink();
    if (!is_shared()) shrink();
    return head;
  }

  // Stops sharing, and gives dead memory back: readily at the back, which costs no copy, and at the
  // front once it is an eighth. Without the memory to do that, it stays as it is.
  void shrink() noexcept {
    if (size_ == 0) return;
    // A heap frees a front in place, but the rest had better move if it is the smaller part.
    if (header()->in_heap && front_ <= size_ && !is_shared()) free_front();
    const std::uint32_t back = header()->capacity - front_ - size_;
    // Cutting much off an inherited allocation would leave the heap full of holes.
    const bool move = is_shared() || front_ > size_ / 8 || (is_slice_ && back > size_ / 8);
    if (move || back > size_ / 32) {
      relocate(size_, move);
    } else {
      is_slice_ = false;
    }
  }

  // Shrinks a slice whose buffer has moved or gone, lest it keep all that storage alive.
  void shrink_if_orphaned() noexcept {
    if (is_slice_ && header()->orphaned) shrink();
  }

 private:
  struct alignas(8) Header {
    std::uint32_t owners;
    std::uint32_t capacity;
    std::uint32_t sliced_end = 0;  // no slice reaches beyond this
    bool orphaned = false;         // only slices are left
    bool in_heap = false;
  };

  [[nodiscard]] Header* header() const noexcept {
    return reinterpret_cast<Header*>(data_ - front_) - 1;
  }
  [[nodiscard]] bool is_shared() const noexcept { return data_ != nullptr && header()->owners > 1; }

  [[nodiscard]] Heap* heap() const noexcept {
    return data_ != nullptr && header()->in_heap ? &Heap::of(header()) : nullptr;
  }
  static std::size_t bytes_for(std::size_t capacity) noexcept {
    return sizeof(Header) + (capacity * sizeof(T));
  }

  void note_end() noexcept {
    header()->sliced_end = std::max(header()->sliced_end, front_ + size_);
  }

  void swap(Buffer& other) noexcept {
    std::swap(is_slice_, other.is_slice_);
    std::swap(data_, other.data_);
    std::swap(front_, other.front_);
    std::swap(size_, other.size_);
    std::swap(room_, other.room_);
  }

  // For storage in a heap that is not shared.
  void free_front() noexcept {
    const std::uint32_t count = front_ / Heap::kAlignment * Heap::kAlignment;
    const Header old = *header();
    if (std::min(count, old.capacity - count) * sizeof(T) < Heap::kLeast) return;
    heap()->free_front(header(), count * sizeof(T));
    front_ -= count;
    new (header()) Header{.owners = 1, .capacity = old.capacity - count, .in_heap = true};
  }

  // To storage of its own, with room for exactly `room` items. Shared storage must `move`.
  bool relocate(std::size_t room, bool move) noexcept {
    Heap* const home = heap();
    if (data_ == nullptr || move) return move_to(home, room);
    void* memory = header();
    if (home == nullptr) {
      memory = std::realloc(header(), bytes_for(front_ + room));
      if (memory == nullptr) return false;
    } else if (!home->resize(memory, bytes_for(front_ + room))) {
      return move_to(home, room);
    }
    own(memory, room, home != nullptr);
    return true;
  }

  [[gnu::noinline]] bool move_to(Heap* home, std::size_t room) noexcept {
    void* const piece = home != nullptr ? home->allocate(bytes_for(room)) : nullptr;
    void* const memory = piece != nullptr ? piece : std::malloc(bytes_for(room));
    if (memory == nullptr) return false;
    Buffer old;
    swap(old);
    own(memory, room, piece != nullptr);
    std::copy_n(old.data_, old.size_, data_);
    size_ = old.size_;
    return true;
  }

  void own(void* memory, std::size_t room, bool in_heap) noexcept {
    room_ = static_cast<std::uint32_t>(room);
    auto* const made =
        new (memory) Header{.owners = 1, .capacity = front_ + room_, .in_heap = in_heap};
    data_ = reinterpret_cast<T*>(made + 1) + front_;
    is_slice_ = false;
  }

  [[gnu::noinline]] void grow(std::size_t size) {
    const std::size_t geometric = std::size_t{size_} + (size_ / 8);
    const bool move = is_shared() || front_ > size_ / 8;
    if (size > kMaxCount || !relocate(std::clamp<std::size_t>(geometric, size, kMaxCount), move)) {
      throw std::bad_alloc();
    }
  }

  T* data_ = nullptr;
  std::uint32_t front_ = 0;  // items of the storage before data_
  std::uint32_t size_ = 0;
  std::uint32_t room_ = 0;  // counted from data_
  bool is_slice_ = false;
};

}  // namespace kvcore
