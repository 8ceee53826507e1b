// Reads the records that libnccl's host code leaves for a kernel. They go by the names in NCCL's source
// (src/include/device.h), and nccl_layout.py has found out where each release keeps them.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace sim::nccl {

// What a kernel is to do, such as AllReduce Sum f32 Ring LL.
struct Function {
  std::string collective, op, type, algorithm, protocol;
};

struct Layout {
  struct Field {
    size_t first_bit, bits;
  };

  int version;  // such as 22707
  std::map<std::string, Field> fields;
  std::map<int, Function> functions;

  // That of the libnccl which holds `kernel`.
  static const Layout& of(const void* kernel);

  Field field(const std::string& name) const;
  size_t size(const std::string& record) const { return field(record).bits / 8; }
};

struct Record {
  const Layout& layout;
  const char* type;
  char* address;

  bool has(const char* name) const { return layout.fields.count(path(name)); }
  // An unsigned field of any width, or a bit field.
  uint64_t number(const char* name) const;

  template <class T>
  T& at(const char* name) const {
    return *reinterpret_cast<T*>(address + layout.field(path(name)).first_bit / 8);
  }

  // The record that a field is, and the one that it points to.
  Record inner(const char* name, const char* type) const { return {layout, type, &at<char>(name)}; }
  Record follow(const char* name, const char* type) const { return {layout, type, at<char*>(name)}; }
  Record operator[](long index) const { return {layout, type, address + index * long(layout.size(type))}; }

 private:
  std::string path(const char* name) const { return std::string(type) + "." + name; }
};

}  // namespace sim::nccl
