// One private file of a disk tier's folder.
#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "records/digests.hpp"

namespace kvcore::disk {

using records::Bytes;
using records::Key;

// The alignment that direct I/O needs. The pages of memory and of a file system may be larger.
inline constexpr size_t kPage = 4096;

// A record is not what was written, or cannot be written. A failed call of the system is a
// std::system_error, and says nothing about the record.
struct RecordError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Throws for the present `errno`.
[[noreturn]] void fail_on(const std::string& name);

class Descriptor {
 public:
  explicit Descriptor(int number = -1) noexcept : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();
  [[nodiscard]] int get() const noexcept { return number_; }

 private:
  int number_;
};

// It stays open, so neither a lack of descriptors nor a change of permissions can stop it. Long
// reads and writes of whole pages bypass the page cache, where the file system allows that.
class File {
 public:
  enum class Use : uint8_t { kRead, kCached, kDirect };

  File() = default;
  // Unless it is only to be read, this creates it if it is missing.
  File(int folder, std::string name, Use use);

  // Both count in `done` the bytes that they have moved, also if they throw. A read stops at the
  // end of the file.
  void read(std::span<uint8_t> out, uint64_t at, size_t& done) const;
  void write(Bytes data, uint64_t at, size_t& done) const;
  // Makes the range read as zeros, and gives its room back where the file system can.
  void clear(uint64_t at, uint64_t size) const;
  void truncate(uint64_t size) const;
  void sync() const;

  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] struct stat status() const;
  [[nodiscard]] uint64_t size() const { return static_cast<uint64_t>(status().st_size); }
  // Does its name still lead to it, and has it at least `length` bytes? This also makes it private
  // again, if somebody has changed that.
  [[nodiscard]] bool is_intact(int folder, uint64_t length) const;

 private:
  [[nodiscard]] bool is_direct(Bytes data, uint64_t at) const noexcept;

  std::string name_;
  Descriptor cached_;
  Descriptor direct_;
};

// The room that a file takes on its volume.
inline uint64_t room_of(const struct stat& status) noexcept {
  return static_cast<uint64_t>(status.st_blocks) * 512;
}

std::vector<std::string> names_in(int folder);
// It is no error if the file has gone already.
void delete_file(int folder, const std::string& name);
void sync_folder(int folder);

// Calls `visit(begin, end)` for each stretch of positions whose numbers count up by one.
template <class Visit>
void for_each_stretch(std::span<const uint32_t> numbers, Visit visit) {
  for (size_t begin = 0, end = 1; begin < numbers.size(); begin = end++) {
    while (end < numbers.size() && numbers[end] == numbers[end - 1] + 1) ++end;
    visit(begin, end);
  }
}

}  // namespace kvcore::disk
