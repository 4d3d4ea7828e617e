#include "index/lanes.hpp"

#include "containers/fail.hpp"
#include "index/key.hpp"

namespace kvcore {
namespace {

void check(const GroupOptions& group, std::uint32_t number, std::uint32_t block_size) {
  const auto refuse = [number](const auto&... why) {
    fail(ErrorKind::kArgument, "group ", number, ": ", why...);
  };
  const bool is_window = group.kind == GroupKind::kWindow;
  if (group.size == 0 || std::max({group.size, group.window, group.sinks}) > kMaxCount) {
    refuse("its size must be at least 1, and no number may exceed ", kMaxCount);
  }
  if (is_window != (group.window > 0) || (!is_window && group.sinks > 0)) {
    refuse("a window group needs a window, and no other takes a window or sinks");
  }
  if (group.kind != GroupKind::kRecurrent && group.checkpoint > 0) {
    refuse("only a recurrent group takes a checkpoint");
  }
  if (group.checkpoint % block_size != 0) {
    refuse("checkpoint is ", group.checkpoint, " but must be a multiple of the block size, ",
           block_size);
  }
}

}  // namespace

Lanes::Lanes(std::span<const GroupOptions> groups, std::uint32_t block_size)
    : groups_(groups.begin(), groups.end()) {
  check_block_size(block_size);
  if (groups.empty() || groups.size() > kMaxGroups) {
    fail(ErrorKind::kArgument, "there are ", groups.size(), " groups but must be from 1 to ",
         kMaxGroups);
  }
  const auto blocks_for = [=](std::uint32_t tokens) {
    return (tokens + block_size - 1) / block_size;
  };
  for (std::uint8_t number = 0; const GroupOptions& group : groups) {
    check(group, number, block_size);
    Lane lane{.group = number++};
    if (group.kind == GroupKind::kWindow) {
      const std::uint32_t sinks = blocks_for(group.sinks);
      if (sinks > 0)
        lanes_.push_back({.kind = Lane::Kind::kSinks, .group = lane.group, .end = sinks});
      lane.kind = Lane::Kind::kWindow;
      lane.begin = sinks;
      lane.reach =
          std::max(blocks_for(group.window - 1), 1U);  // a block keeps its path in the tree
      windows_ |= static_cast<std::uint16_t>(1U << lane.group);
    } else if (group.kind == GroupKind::kRecurrent) {
      lane.kind = Lane::Kind::kState;
      lane.reach = 1;
      lane.checkpoint = group.checkpoint / block_size;
    }
    lanes_.push_back(lane);
  }
  std::ranges::stable_sort(lanes_, {}, &Lane::kind);
  size_ = static_cast<std::uint32_t>(lanes_.size());
  with_tokens_ = size_ - static_cast<std::uint32_t>(std::ranges::count_if(lanes_, &Lane::is_state));
  are_plain_ = size_ == 1 && lanes_[0].is_full() && groups[0].size == 1;
}

std::uint32_t Lanes::find(std::uint32_t group, Lane::Kind kind) const noexcept {
  const auto found = std::ranges::find_if(
      lanes_, [=](const Lane& lane) { return lane.group == group && lane.kind == kind; });
  return static_cast<std::uint32_t>(found - lanes_.begin());
}

}  // namespace kvcore
