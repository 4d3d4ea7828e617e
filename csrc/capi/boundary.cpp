#include "capi/boundary.hpp"

#include <array>
#include <new>
#include <string_view>
#include <utility>

namespace kvcore::capi {
namespace {

constexpr std::size_t kLargestStruct = 4096;

constexpr std::array<std::pair<ErrorKind, kvcore_status>, 5> kStatuses{
    {{ErrorKind::kArgument, KVCORE_ERROR_ARGUMENT},
     {ErrorKind::kCapacity, KVCORE_ERROR_CAPACITY},
     {ErrorKind::kHandle, KVCORE_ERROR_HANDLE},
     {ErrorKind::kState, KVCORE_ERROR_STATE},
     {ErrorKind::kInvariant, KVCORE_ERROR_INVARIANT}}};

kvcore_status status_of(ErrorKind wanted) noexcept {
  for (const auto& [kind, status] : kStatuses) {
    if (kind == wanted) return status;
  }
  return KVCORE_ERROR_OTHER;
}

kvcore_status say(kvcore_error* error, kvcore_status status, std::string_view text) noexcept {
  if (error == nullptr) return status;
  std::size_t size = std::min(text.size(), sizeof(error->message) - 1);
  while (size > 0 && size < text.size() && (text[size] & 0xC0) == 0x80) --size;  // whole UTF-8
  error->message[text.copy(error->message, size)] = '\0';
  return status;
}

}  // namespace

kvcore_status report(kvcore_error* error) noexcept {
  try {
    throw;
  } catch (const Error& fault) {
    return say(error, status_of(fault.kind()), fault.what());
  } catch (const std::bad_alloc&) {
    return say(error, KVCORE_ERROR_MEMORY, "out of memory; nothing has changed");
  } catch (const std::exception& fault) {
    return say(error, KVCORE_ERROR_OTHER, fault.what());
  } catch (...) {
    return say(error, KVCORE_ERROR_OTHER, "an unknown exception");
  }
}

void throw_for(kvcore_status given, const kvcore_error* error) {
  if (given == KVCORE_ERROR_MEMORY) throw std::bad_alloc();
  const std::string message = error != nullptr ? error->message : compose("status ", given);
  for (const auto& [kind, status] : kStatuses) {
    if (status == given) throw Error(kind, message);
  }
  throw std::runtime_error(message);
}

std::uint32_t read_count(std::uint64_t value, const char* name, std::uint32_t most) {
  if (value > most)
    fail(ErrorKind::kArgument, name, " is ", value, " but must be from 0 to ", most);
  return static_cast<std::uint32_t>(value);
}

void check_flags(std::uint64_t flags, std::uint64_t known, const char* name) {
  if ((flags & ~known) == 0) return;
  fail(ErrorKind::kArgument, name, " has the flags ", flags & ~known,
       ", which this release of kvcore does not know there");
}

void check_array(const void* items, std::size_t count, const char* name, std::uint32_t most) {
  if (count > most) fail(ErrorKind::kArgument, name, " has ", count, " items; the most is ", most);
  if (items == nullptr && count > 0) {
    fail(ErrorKind::kArgument, name, " is null but has a length of ", count);
  }
}

std::vector<SequenceId> read_sequences(const kvcore_sequence* seqs, std::size_t count,
                                       const char* name) {
  const std::span given = read_array(seqs, count, name);
  std::vector<SequenceId> ids(count);
  std::ranges::transform(given, ids.begin(), [](kvcore_sequence seq) { return id_of(seq); });
  return ids;
}

std::size_t size_of(const void* given, const char* name) {
  const std::size_t size = require(static_cast<const std::size_t*>(given), name);
  if (size <= sizeof(void*) || size % sizeof(std::size_t) != 0 || size > kLargestStruct) {
    fail(ErrorKind::kArgument, name, " has a struct_size of ", size,
         "; set it to the struct's size");
  }
  return size;
}

void copy_in(const void* given, void* ours, std::size_t size, std::size_t least, const char* name) {
  const std::span bytes(static_cast<const char*>(given), size_of(given, name));
  if (bytes.size() < least) {
    fail(ErrorKind::kArgument, name, " has a struct_size of ", bytes.size(),
         ", which would leave out fields; set it to the struct's size, ", size);
  }
  const std::size_t known = std::min(size, bytes.size());
  if (std::ranges::any_of(bytes.subspan(known), [](char byte) { return byte != 0; })) {
    fail(ErrorKind::kArgument, name, " sets a field that this kvcore, of ABI version ",
         KVCORE_ABI_VERSION, ", does not have; upgrade it, or zero the struct first");
  }
  std::memcpy(ours, given, known);
}

void copy_out(const void* ours, std::size_t size, void* given, const char* name) {
  const std::size_t room = size_of(given, name);
  std::memset(given, 0, room);
  std::memcpy(given, ours, std::min(size, room));
  std::memcpy(given, &room, sizeof(room));
}

}  // namespace kvcore::capi
