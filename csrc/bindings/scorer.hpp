#pragma once

#include <pybind11/pybind11.h>

#include <atomic>
#include <cstdint>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "kvcore/eviction.hpp"

namespace kvcore::bindings {

struct Manager;

// An eviction policy written in Python. One that raises or returns nonsense is passed over. It
// takes the GIL, as an extension may call the manager without.
class PythonScorer : public Scorer {
 public:
  explicit PythonScorer(pybind11::handle given);

  void observe(std::span<const RunEvent> events) override;
  std::vector<double> score(std::span<const RunInfo> runs) override;

  pybind11::object policy;
  Manager* manager = nullptr;
  std::atomic<std::uint64_t> errors = 0;

 private:
  template <class Call>
  void attempt(const char* method, Call call);

  std::set<std::string> warned_;
};

}  // namespace kvcore::bindings
