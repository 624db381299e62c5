/* kvroute_router.index._index: the Python face of index.c. Holder n has id n + 1. */
#include <Python.h>

#include "index.h"

typedef struct {
    PyObject_HEAD
    Index index;
} IndexObject;

static Index *index_of(PyObject *self)
{
    return &((IndexObject *)self)->index;
}

static bool parse_holder(const Index *index, PyObject *number, HolderId *id)
{
    Py_ssize_t holder = PyNumber_AsSsize_t(number, NULL);
    if (holder == -1 && PyErr_Occurred())
        return false;
    if (holder < 0 || (size_t)holder >= index->last_id
        || index->holders[holder + 1].state != HOLDER_OPEN) {
        PyErr_Format(PyExc_ValueError, "holder %S is not open", number);
        return false;
    }
    *id = (HolderId)holder + 1;
    return true;
}

/* On success the caller releases `view`. */
static bool parse_hashes(PyObject *packed, Py_buffer *view, Hashes *hashes)
{
    if (PyObject_GetBuffer(packed, view, PyBUF_SIMPLE) < 0)
        return false;
    *hashes = (Hashes){view->buf, (size_t)view->len / sizeof(uint64_t)};
    if ((size_t)view->len % sizeof(uint64_t))
        PyErr_SetString(PyExc_ValueError, "hashes must be a whole number of 8-byte values");
    else if (hashes->count > INT32_MAX)
        PyErr_SetString(PyExc_ValueError, "too many hashes for one call");
    else
        return true;
    PyBuffer_Release(view);
    return false;
}

static PyObject *Index_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    unsigned long long seed;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "K", (char *[]){"seed", NULL}, &seed))
        return NULL;
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !index_init(index_of(self), seed)) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    return self;
}

static void Index_dealloc(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    index_free(index_of(self));
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF((PyObject *)type);
}

static Py_ssize_t Index_length(PyObject *self)
{
    return (Py_ssize_t)index_size(index_of(self));
}

static PyObject *Index_open(PyObject *self, PyObject *unused)
{
    HolderId id;
    if (!index_open(index_of(self), &id))
        return PyErr_NoMemory();
    PyObject *holder = PyLong_FromUnsignedLong(id - 1);
    if (!holder)
        index_close(index_of(self), id);
    return holder;
}

static PyObject *Index_close(PyObject *self, PyObject *holder)
{
    HolderId id;
    if (!parse_holder(index_of(self), holder, &id))
        return NULL;
    index_close(index_of(self), id);
    Py_RETURN_NONE;
}

static PyObject *Index_sweep(PyObject *self, PyObject *unused)
{
    if (!index_sweep(index_of(self)))
        return PyErr_NoMemory();
    return PyBool_FromLong(index_of(self)->unswept_blocks != 0);
}

static PyObject *apply(Index *index, PyObject *args, bool (*change)(Index *, HolderId, Hashes))
{
    PyObject *holder, *packed, *result = NULL;
    Py_buffer view;
    Hashes hashes;
    HolderId id;
    if (!PyArg_ParseTuple(args, "OO", &holder, &packed) || !parse_hashes(packed, &view, &hashes))
        return NULL;
    if (parse_holder(index, holder, &id))
        result = change(index, id, hashes) ? Py_NewRef(Py_None) : PyErr_NoMemory();
    PyBuffer_Release(&view);
    return result;
}

static PyObject *Index_store(PyObject *self, PyObject *args)
{
    return apply(index_of(self), args, index_store);
}

static PyObject *Index_remove(PyObject *self, PyObject *args)
{
    return apply(index_of(self), args, index_remove);
}

static PyObject *Index_digest(PyObject *self, PyObject *holder)
{
    HolderId id;
    if (!parse_holder(index_of(self), holder, &id))
        return NULL;
    const Holder *held = &index_of(self)->holders[id];
    return Py_BuildValue("KK", (unsigned long long)held->blocks, (unsigned long long)held->xor);
}

static PyObject *Index_packed_depths(PyObject *self, PyObject *packed)
{
    Index *index = index_of(self);
    Py_buffer view;
    Hashes hashes;
    if (!parse_hashes(packed, &view, &hashes))
        return NULL;
    PyObject *depths = PyByteArray_FromStringAndSize(NULL, index->last_id * sizeof(int32_t));
    if (depths && index->last_id)
        index_match(index, hashes, (int32_t *)PyByteArray_AsString(depths));
    PyBuffer_Release(&view);
    return depths;
}

static PyMethodDef Index_methods[] = {
    {"open", Index_open, METH_NOARGS, NULL},
    {"close", Index_close, METH_O, NULL},
    {"sweep", Index_sweep, METH_NOARGS, NULL},
    {"store", Index_store, METH_VARARGS, NULL},
    {"remove", Index_remove, METH_VARARGS, NULL},
    {"digest", Index_digest, METH_O, NULL},
    {"packed_depths", Index_packed_depths, METH_O, NULL},
    {0},
};

static PyType_Spec Index_spec = {
    .name = "kvroute_router.index._index.Index",
    .basicsize = sizeof(IndexObject),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots = (PyType_Slot[]){
        {Py_tp_new, Index_new},
        {Py_tp_dealloc, Index_dealloc},
        {Py_tp_methods, Index_methods},
        {Py_mp_length, Index_length},
        {0},
    },
};

static int add_index_type(PyObject *module)
{
    PyObject *type = PyType_FromSpec(&Index_spec);
    int result = PyModule_AddObjectRef(module, "Index", type);
    Py_XDECREF(type);
    return result;
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "kvroute_router.index._index",
    .m_slots = (PyModuleDef_Slot[]){{Py_mod_exec, add_index_type}, {0}},
};

PyMODINIT_FUNC PyInit__index(void)
{
    return PyModuleDef_Init(&definition);
}
