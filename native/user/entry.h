// Goes ahead of a user's source. It lets the compiler check the declared arguments against the
// function's parameters, and marks that function as the one to launch.
#pragma once
#if defined(__HIP__)
#include <hip/hip_runtime.h>
#endif

#include <tuple>
#include <type_traits>
#include <utility>

namespace cktune_user {

template <class... Types>
struct Parameters {
  static constexpr int kCount = sizeof...(Types);

  // Past the end it is a char, so that a wrong count gives one error rather than pages of them.
  template <int kIndex>
  using At = std::tuple_element_t<(kIndex < kCount ? kIndex : kCount), std::tuple<Types..., char>>;
};

template <class Result, class... Types>
Parameters<Types...> parameters_of(Result (*)(Types...));

template <class Type>
constexpr bool kPointer = std::is_pointer_v<Type>;
template <class Type, int kBytes>
constexpr bool kInteger =
    (std::is_integral_v<Type> || std::is_enum_v<Type>) && sizeof(Type) == kBytes;
template <class Type, int kBytes>
constexpr bool kReal = std::is_floating_point_v<Type> && sizeof(Type) == kBytes;
template <class Type>
constexpr bool kHalf = !std::is_integral_v<Type> && sizeof(Type) == 2;

template <class Result, class... Types, std::size_t... kIndices>
void call(Result (*function)(Types...), void* const* arguments, std::index_sequence<kIndices...>) {
  function(*static_cast<Types*>(arguments[kIndices])...);
}

// An exception ends the worker, with its message.
template <class Result, class... Types>
void call(Result (*function)(Types...), void* const* arguments) noexcept {
  call(function, arguments, std::index_sequence_for<Types...>{});
}

}  // namespace cktune_user

#if defined(__CUDACC__) || defined(__HIP__)

// Instantiates the kernel, and makes the assembly spell its mangled name.
#define CKTUNE_ENTRY(...)                                                   \
  extern "C" {                                                              \
  __device__ __attribute__((used)) void* cktune_entry = (void*)__VA_ARGS__; \
  }

#else

#define CKTUNE_ENTRY(...)                                                                         \
  extern "C" __attribute__((visibility("default"))) void cktune_entry(void* const* cktune_values, \
                                                                      const void*) {              \
    cktune_user::call(__VA_ARGS__, cktune_values);                                                \
  }

#endif
