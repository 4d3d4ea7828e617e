// What a kvcore_batch is: the results of one call, whose size the caller could not know.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "capi/boundary.hpp"

namespace kvcore::capi {

struct Batch {
  std::vector<Transfer> transfers;
  std::vector<CacheEvent> events;
  std::vector<NewBlocks> new_blocks;
  std::vector<std::vector<BlockCopy>> copies;              // by group
  std::map<std::size_t, std::vector<kvcore_media>> media;  // of the events that were read
};

inline Batch& batch_of(kvcore_batch* batch) {
  return require(reinterpret_cast<Batch*>(batch), "batch");
}

// Nothing is allocated after `fill` has taken the items from the manager, so none can be lost.
template <class Fill>
kvcore_status take(kvcore_batch** batch, std::size_t* count, kvcore_error* error, Fill fill) {
  return guarded(error, [&] {
    kvcore_batch*& out = require(batch, "batch");
    std::size_t& size = require(count, "count");
    auto taken = std::make_unique<Batch>();
    fill(*taken);
    size = taken->transfers.size() + taken->events.size() + taken->new_blocks.size();
    for (const auto& copies : taken->copies) size += copies.size();
    out = size > 0 ? reinterpret_cast<kvcore_batch*>(taken.release()) : nullptr;
  });
}

template <class T>
const T& item_at(const std::vector<T>& items, std::size_t index, const char* noun) {
  if (index >= items.size()) {
    fail(ErrorKind::kArgument, "index is ", index, " but the batch has ", items.size(), " ", noun);
  }
  return items[index];
}

}  // namespace kvcore::capi
