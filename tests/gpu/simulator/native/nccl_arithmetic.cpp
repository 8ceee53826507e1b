#include "nccl_arithmetic.h"

#include <bit>
#include <cstring>
#include <type_traits>
#include <utility>

#include "runtime.h"

namespace sim::nccl {
namespace {

struct BFloat16 {
  uint16_t bits;

  BFloat16(float value = 0) {
    auto wide = std::bit_cast<uint32_t>(value);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to nearest, ties to even
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

// Replaces each value by `function(value, index)`. As in NCCL, all integers are held as unsigned.
template <class Function>
void update(const std::string& type, char* data, size_t bytes, Function function) {
  auto as = [&]<class T>(T) {
    T* values = reinterpret_cast<T*>(data);
    for (size_t index = 0; index < bytes / sizeof(T); index++) values[index] = function(values[index], index);
  };
  if (type == "u8" || type == "i8") return as(uint8_t());
  if (type == "u32" || type == "i32") return as(uint32_t());
  if (type == "u64" || type == "i64") return as(uint64_t());
  if (type == "f16") return as(_Float16());
  if (type == "f32") return as(float());
  if (type == "f64") return as(double());
  if (type == "bf16") return as(BFloat16());
  lacks("arithmetic on " + type);
}

template <class T>
T element(const void* values, size_t index) {
  T value;
  memcpy(static_cast<void*>(&value), static_cast<const char*>(values) + index * sizeof value, sizeof value);
  return value;
}

}  // namespace

void Arithmetic::load_argument() {
  auto address = reinterpret_cast<void*>(std::exchange(argument, 0));
  memcpy(&argument, address, width());
}

void Arithmetic::prepare(char* data, size_t bytes) const {
  if (op == "PreMulSum")
    update(type, data, bytes,
           [&]<class T>(T value, size_t) -> T { return value * element<T>(&argument, 0); });
}

void Arithmetic::combine(char* data, const char* more, size_t bytes) const {
  auto apply = [&](auto function) {
    update(type, data, bytes,
           [&]<class T>(T value, size_t index) -> T { return function(value, element<T>(more, index)); });
  };
  if (op == "Prod") return apply([](auto one, auto other) { return one * other; });
  if (op != "MinMax") return apply([](auto one, auto other) { return one + other; });
  apply([&]<class T>(T one, T other) {
    if constexpr (std::is_integral_v<T>)
      return T(one ^ argument) < T(other ^ argument) ? one : other;
    else
      return (one < other) != (argument & 1) ? one : other;
  });
}

void Arithmetic::finish(char* data, size_t bytes) const {
  if (op != "SumPostDiv") return;
  update(type, data, bytes, [&]<class T>(T value, size_t) -> T {
    if constexpr (std::is_integral_v<T>)
      return argument & 1 ? std::make_signed_t<T>(value) / int64_t(argument / 2) : value / (argument / 2);
    else
      lacks("SumPostDiv on " + type);
  });
}

}  // namespace sim::nccl
