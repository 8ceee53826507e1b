// The reductions, on each of NCCL's types.
#pragma once

#include <cstdint>
#include <string>

namespace sim::nccl {

struct Arithmetic {
  std::string op, type;  // as in `Function`
  // PreMulSum: the factor. SumPostDiv: the divisor, times two, plus one for a signed type. MinMax: the bits
  // to flip so that the smaller number wins.
  uint64_t argument;

  size_t width() const { return std::stoi(type.substr(type.find_first_of("123456789"))) / 8; }
  // Replaces an `argument` that is only the address of the factor.
  void load_argument();

  // For each rank's own input.
  void prepare(char* data, size_t bytes) const;
  void combine(char* data, const char* more, size_t bytes) const;
  // For the whole sum.
  void finish(char* data, size_t bytes) const;
};

}  // namespace sim::nccl
