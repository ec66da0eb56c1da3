// How the host runtime calls a kernel: once for each block of its grid, as on a GPU.
#pragma once

namespace host {

struct Block {
  long long index;
  long long count;
  void* shared;  // Scratch memory of the thread that runs the block, aligned to 64 bytes.
};

using Entry = void (*)(void* const* arguments, const Block* block);

inline thread_local Block this_block;

template <class Kernel, class... Values>
void unpack(Kernel kernel, void (*)(), void* const*, Values... values) {
  kernel(values...);
}

template <class Kernel, class Next, class... Rest, class... Values>
void unpack(Kernel kernel, void (*)(Next, Rest...), void* const* arguments, Values... values) {
  unpack(kernel, static_cast<void (*)(Rest...)>(nullptr), arguments + 1, values...,
         *static_cast<Next*>(*arguments));
}

// Calls a kernel with the values that an array of pointers names, one for each parameter.
template <class... Parameters>
void call(void (*kernel)(Parameters...), void* const* arguments) {
  unpack(kernel, kernel, arguments);
}

}  // namespace host
