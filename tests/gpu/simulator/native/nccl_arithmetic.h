// The reductions, on each of NCCL's types.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>

#include "nccl_layout.h"

namespace sim::nccl {

struct BFloat16 {
  uint16_t bits;

  BFloat16(float value = 0) {
    auto wide = std::bit_cast<uint32_t>(value);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to nearest, ties to even
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

// Calls `action` with a value of the C++ type for `type`.
template <class Action>
void with_type(Type type, Action action) {
  switch (type) {
    case INT8:
      return action(int8_t());
    case UINT8:
      return action(uint8_t());
    case INT32:
      return action(int32_t());
    case UINT32:
      return action(uint32_t());
    case INT64:
      return action(int64_t());
    case UINT64:
      return action(uint64_t());
    case FLOAT16:
      return action(_Float16());
    case FLOAT32:
      return action(float());
    case FLOAT64:
      return action(double());
    default:
      return action(BFloat16());
  }
}

struct Arithmetic {
  Type type;
  Operator op;
  const Share& share;

  size_t width() const {
    size_t bytes;
    with_type(type, [&](auto value) { bytes = sizeof value; });
    return bytes;
  }

  // For each rank's own input.
  void prepare(char* data, size_t bytes) const {
    if (op != SCALE_THEN_SUM) return;
    const void* scalar = share.scalar_is_pointer ? reinterpret_cast<void*>(share.scalar) : &share.scalar;
    update(data, bytes, [&]<class T>(T value, size_t) { return value * *static_cast<const T*>(scalar); });
  }

  void combine(char* data, const char* more, size_t bytes) const {
    update(data, bytes, [&]<class T>(T value, size_t index) -> T {
      T other = reinterpret_cast<const T*>(more)[index];
      if (op == MAX) return std::max(value, other);
      if (op == MIN) return std::min(value, other);
      return op == PRODUCT ? value * other : value + other;
    });
  }

  // For the whole sum.
  void finish(char* data, size_t bytes) const {
    if (op == SUM_THEN_DIVIDE)
      update(data, bytes, [&]<class T>(T value, size_t) { return value / T(share.scalar); });
  }

 private:
  template <class Function>
  void update(char* data, size_t bytes, Function function) const {
    with_type(type, [&]<class T>(T) {
      T* values = reinterpret_cast<T*>(data);
      for (size_t index = 0; index < bytes / sizeof(T); index++)
        values[index] = function(values[index], index);
    });
  }
};

}  // namespace sim::nccl
