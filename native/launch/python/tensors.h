// Reading a PyTorch tensor's address and layout through DLPack's C exchange interface, which needs
// neither PyTorch's headers nor its libraries.
#pragma once
#include <cstdint>
#include <cstring>

#include "object.h"

namespace cktune::python {

// These two are laid out as in dlpack.h, version 1.
struct DLTensor {
  void* data;
  std::int32_t device_type, device_id, rank, type;
  const std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

struct DLPackExchangeAPI {
  std::uint32_t major_version, minor_version;
  void *earlier_api, *allocate, *export_owned, *import_owned;
  int (*describe)(PyObject* tensor, DLTensor* description);
};

// All that a tensor's fitness for a kernel depends on, besides its address.
struct Signature {
  static constexpr int kMostAxes = 8;

  std::size_t bytes() const { return sizeof words[0] * length; }
  bool operator==(const Signature& other) const {
    return length == other.length && std::memcmp(words, other.words, bytes()) == 0;
  }

  int length = 0;  // Zero matches no tensor.
  std::int64_t words[4 + 2 * kMostAxes];
};

class TensorReader {
 public:
  // Subclasses other than Parameter may redefine anything, so they are never read here.
  void use(const Object& torch) {
    const Object tensor = torch.attribute("Tensor");
    const Object capsule = tensor.attribute("__dlpack_c_exchange_api__");
    const auto* api = static_cast<const DLPackExchangeAPI*>(
        PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api"));
    if (!api) throw Raised{};
    if (api->major_version != 1 || !api->describe) return;
    // These references are kept for as long as the process lives.
    dtype_name_ = Object(PyUnicode_InternFromString("dtype")).release();
    is_neg_name_ = Object(PyUnicode_InternFromString("is_neg")).release();
    parameter_type_ = torch.attribute("nn").attribute("Parameter").release();
    tensor_type_ = Object::borrowed(tensor.get()).release();
    describe_ = api->describe;
  }

  // False for anything but a plain, dense tensor on a CPU or GPU whose memory holds its values.
  bool read(const Object& operand, Signature& signature, std::uintptr_t& address) const {
    if (!describe_) return false;
    const Object type(PyObject_Type(operand.get()));
    if (type.get() != tensor_type_ && type.get() != parameter_type_) return false;
    // DLPack does not know of negated views, and gives some of PyTorch's types the same code.
    if (Object(PyObject_CallMethodObjArgs(operand.get(), is_neg_name_, nullptr)).is_true()) {
      return false;
    }
    const Object dtype(PyObject_GetAttr(operand.get(), dtype_name_));
    DLTensor tensor{};
    if (describe_(operand.get(), &tensor)) {  // It is sparse or nested, or has no storage.
      PyErr_Clear();
      return false;
    }
    const int device = tensor.device_type;
    if (device != kCpu && device != kCuda && device != kRocm) return false;
    if (tensor.rank > Signature::kMostAxes || (tensor.rank && !tensor.strides)) return false;

    std::int64_t* word = signature.words;
    *word++ = reinterpret_cast<std::intptr_t>(dtype.get());  // Each type is one lasting object.
    *word++ = device;
    *word++ = tensor.device_id;
    *word++ = tensor.rank;
    for (int axis = 0; axis < tensor.rank; ++axis) {
      *word++ = tensor.shape[axis];
      *word++ = tensor.strides[axis];
    }
    signature.length = word - signature.words;
    address = reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset;
    return true;
  }

 private:
  static constexpr int kCpu = 1, kCuda = 2, kRocm = 10;

  int (*describe_)(PyObject*, DLTensor*) = nullptr;
  PyObject *tensor_type_ = nullptr, *parameter_type_ = nullptr;
  PyObject *dtype_name_ = nullptr, *is_neg_name_ = nullptr;
};

inline TensorReader tensors;

// use_torch(torch)
inline Object use_torch(const Call& call) {
  tensors.use(call[0]);
  return Object::borrowed(none);
}

// signature(*tensors): bytes that are equal for like tensors, or None if one cannot be read here.
// An argument may be None.
inline Object signature(const Call& call) {
  std::string joined;
  for (Py_ssize_t i = 0; i < call.count; ++i) {
    Signature signature;
    std::uintptr_t address = 0;
    if (call.arguments[i] != none && !tensors.read(call[i], signature, address)) {
      return Object::borrowed(none);
    }
    if (joined.empty()) joined.reserve(call.count * sizeof signature);
    joined.push_back(char(signature.length));
    joined.append(reinterpret_cast<const char*>(signature.words), signature.bytes());
  }
  return Object(PyBytes_FromStringAndSize(joined.data(), joined.size()));
}

}  // namespace cktune::python
