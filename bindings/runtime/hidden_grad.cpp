// The `.grad` attribute that python/cuembed/torch/_grad/hiding.py describes. Every parameter of the
// program comes to have it, so it is a built-in descriptor, which is as quick as PyTorch's own.
#include "ops/operations.hpp"

namespace cuembed::python {
namespace {

namespace nb = nanobind;

/// Never freed, like the objects that it names: the classes keep the descriptor until Python ends.
struct GradAttribute {
  GradAttribute(nb::handle real_attribute, nb::handle queued_kind)
      : real(real_attribute.inc_ref()),
        kind(queued_kind.inc_ref()),
        get(reinterpret_cast<descrgetfunc>(PyType_GetSlot(Py_TYPE(real.ptr()), Py_tp_descr_get))),
        set(reinterpret_cast<descrsetfunc>(PyType_GetSlot(Py_TYPE(real.ptr()), Py_tp_descr_set))) {}

  /// Whether a queued gradient reads as None. If not, this notes that it has been handed out.
  bool hides(nb::handle grad) const {
    const nb::object value = nb::getattr(nb::getattr(grad, queue), shared);
    // A value that has been read is not hidden.
    if (value.is_none() || nb::getattr(value, was_read).ptr() == Py_True) return false;
    if (nb::getattr(value, is_hidden).ptr() == Py_True) return true;
    nb::setattr(value, was_read, Py_True);
    return false;
  }

  nb::handle real, kind;
  descrgetfunc get;
  descrsetfunc set;
  nb::handle queue = PyUnicode_InternFromString("_queue");
  nb::handle shared = PyUnicode_InternFromString("shared");
  nb::handle is_hidden = PyUnicode_InternFromString("is_hidden");
  nb::handle was_read = PyUnicode_InternFromString("was_read");
  PyGetSetDef definition{};
};

PyObject* read_grad(PyObject* tensor, void* closure) {
  const auto& own = *static_cast<const GradAttribute*>(closure);
  nb::object grad = nb::steal(own.get(own.real.ptr(), tensor, nullptr));
  try {
    if (grad.is_valid() && grad.type().is(own.kind) && own.hides(grad)) grad = nb::none();
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  }
  return grad.release().ptr();
}

int write_grad(PyObject* tensor, PyObject* grad, void* closure) {
  const auto& own = *static_cast<const GradAttribute*>(closure);
  return own.set(own.real.ptr(), tensor, grad);
}

/// `real` is `Tensor.grad`, and `kind` is `QueuedGrad`.
nb::object hiding_attribute(nb::handle real, nb::handle kind) {
  const nb::object owner = real.attr("__objclass__");
  nb::str documentation(real.attr("__doc__"));
  auto* const own = new GradAttribute(real, kind);
  own->definition = {"grad", read_grad, write_grad, documentation.c_str(), own};
  documentation.release();
  PyObject* const made =
      PyDescr_NewGetSet(reinterpret_cast<PyTypeObject*>(owner.ptr()), &own->definition);
  if (made == nullptr) throw nb::python_error();
  return nb::steal(made);
}

}  // namespace

void bind_hidden_grad(nb::module_& module) { define(module, "hiding_attribute", hiding_attribute); }

}  // namespace cuembed::python
