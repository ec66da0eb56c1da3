// Calling a kernel with arguments that are known only by their addresses.
#pragma once

namespace host {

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
