#include "disk/cells.hpp"

#include <algorithm>
#include <string>
#include <system_error>

namespace kvcore::disk {

Cells::Cells(int folder, size_t width) : width_(width) { reopen(folder); }

void Cells::reopen(int folder) {
  file_ = File(folder, std::to_string(width_) + ".kv", File::Use::kDirect);
  stored_ = static_cast<uint32_t>(std::min<uint64_t>(file_.size() / width_, INT32_MAX));
  stale_.merge(holes_);
}

void Cells::claim(const std::vector<bool>& is_taken) {
  count_ = static_cast<uint32_t>(is_taken.size());
  for (uint32_t cell = 0; cell < count_; ++cell) {
    if (!is_taken[cell]) stale_.insert(stale_.end(), cell);
  }
}

uint32_t Cells::take() {
  std::set<uint32_t>& free = stale_.empty() ? holes_ : stale_;
  return free.empty() ? count_++ : free.extract(free.begin()).value();
}

void Cells::scrub(uint32_t first) {
  while (count_ > first && stale_.erase(count_ - 1) + holes_.erase(count_ - 1) > 0) --count_;
  stored_ = std::min(stored_, count_);
  const struct stat status = file_.status();
  const uint64_t length = uint64_t{count_} * width_;
  if (static_cast<uint64_t>(status.st_size) > length) file_.truncate(length);

  // A page that a stretch shares with a hole is only given back if one call covers all of it.
  // Network file systems report megabytes, and some of them can only clear by writing zeros.
  constexpr size_t kLargestPage = size_t{64} << 10U;
  const size_t page = std::clamp(static_cast<size_t>(status.st_blksize), kPage, kLargestPage);
  const auto reach = static_cast<uint32_t>(width_ % page == 0 ? 0 : (page / width_) + 1);
  const std::vector<uint32_t> cells(stale_.lower_bound(first), stale_.end());
  for_each_stretch(cells, [&](size_t begin, size_t end) {
    uint32_t low = cells[begin];
    uint32_t high = cells[end - 1] + 1;
    for (uint32_t step = 0; step < reach && holes_.contains(low - 1); ++step) --low;
    for (uint32_t step = 0; step < reach && holes_.contains(high); ++step) ++high;
    file_.clear(uint64_t{low} * width_, uint64_t{high - low} * width_);
    for (size_t i = begin; i < end; ++i) holes_.insert(stale_.extract(cells[i]));
  });
}

void Cells::read(std::span<const uint32_t> cells, std::span<uint8_t> rows, size_t& done) const {
  done = 0;
  for_each_stretch(cells, [&](size_t begin, size_t end) {
    size_t bytes = 0;
    try {
      file_.read(rows.subspan(begin * width_, (end - begin) * width_),
                 uint64_t{cells[begin]} * width_, bytes);
    } catch (const std::system_error&) {
      done += bytes / width_;
      throw;
    }
    done += bytes / width_;
    if (done < end) throw RecordError(file_.name() + " is cut short");
  });
}

void Cells::write(std::span<const uint32_t> cells, Bytes rows, size_t& done) const {
  done = 0;
  for_each_stretch(cells, [&](size_t begin, size_t end) {
    size_t bytes = 0;
    try {
      file_.write(rows.subspan(begin * width_, (end - begin) * width_),
                  uint64_t{cells[begin]} * width_, bytes);
    } catch (const std::system_error&) {
      done += bytes / width_;
      throw;
    }
    done = end;
  });
}

}  // namespace kvcore::disk
