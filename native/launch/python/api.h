// The part of CPython's stable ABI that the launcher uses. It is declared here because many
// installations of Python have no headers. The interpreter supplies the symbols.
#pragma once
#include <cstddef>

extern "C" {

struct PyObject;
struct PyThreadState;
using Py_ssize_t = std::ptrdiff_t;

struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* arguments, Py_ssize_t count);
  int flags;
  const char* documentation;
};
constexpr int kFastCall = 0x80;  // METH_FASTCALL

int Py_IsInitialized();
void Py_IncRef(PyObject* object);
void Py_DecRef(PyObject* object);
PyObject* Py_BuildValue(const char* format, ...);
PyThreadState* PyEval_SaveThread();
void PyEval_RestoreThread(PyThreadState* state);

PyObject* PyErr_Occurred();
void PyErr_Clear();
void PyErr_SetString(PyObject* type, const char* message);

PyObject* PyObject_Type(PyObject* object);
int PyObject_IsTrue(PyObject* object);
PyObject* PyObject_GetAttr(PyObject* object, PyObject* name);
PyObject* PyObject_GetAttrString(PyObject* object, const char* name);
PyObject* PyObject_CallMethodObjArgs(PyObject* object, PyObject* name, ...);
Py_ssize_t PySequence_Size(PyObject* sequence);
PyObject* PySequence_GetItem(PyObject* sequence, Py_ssize_t index);

PyObject* PyBool_FromLong(long value);
long long PyLong_AsLongLong(PyObject* number);
unsigned long long PyLong_AsUnsignedLongLongMask(PyObject* number);
PyObject* PyLong_FromUnsignedLongLong(unsigned long long value);
int PyBytes_AsStringAndSize(PyObject* bytes, char** data, Py_ssize_t* size);
PyObject* PyBytes_FromStringAndSize(const char* data, Py_ssize_t size);
PyObject* PyUnicode_InternFromString(const char* text);
PyObject* PyList_New(Py_ssize_t size);
int PyList_SetItem(PyObject* list, Py_ssize_t index, PyObject* stolen);
PyObject* PyTuple_Pack(Py_ssize_t size, ...);
PyObject* PyDict_New();
int PyDict_SetItemString(PyObject* dictionary, const char* key, PyObject* value);

PyObject* PyCapsule_New(void* pointer, const char* name, void (*destroy)(PyObject* capsule));
void* PyCapsule_GetPointer(PyObject* capsule, const char* name);
PyObject* PyCFunction_NewEx(PyMethodDef* method, PyObject* self, PyObject* module);

}  // extern "C"
