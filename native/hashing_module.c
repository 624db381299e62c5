/* kvroute_common._hashing: the loops of hashing.py.
 *
 * XXH3 itself comes from the xxhash package, whose extension exports the xxHash library's C
 * functions. So building this needs no header, and both implementations run the same hash.
 */
#include <Python.h>

#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

static uint64_t (*xxh3)(const void *input, size_t length, uint64_t seed);

static PyObject *chain(PyObject *module, PyObject *args, PyObject *kwargs)
{
    static char *names[] = {"tokens", "block_size", "parent", NULL};
    Py_buffer tokens;
    Py_ssize_t block_size;
    unsigned long long parent;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "y*nK", names, &tokens, &block_size, &parent))
        return NULL;
    if (block_size < 1) {
        PyBuffer_Release(&tokens);
        return PyErr_Format(PyExc_ValueError, "block size %zd is not positive", block_size);
    }
    size_t blocks = (size_t)tokens.len / sizeof(uint32_t) / (size_t)block_size;
    size_t step = (size_t)block_size * sizeof(uint32_t);
    PyObject *hashes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(blocks * sizeof(uint64_t)));
    if (hashes) {
        char *out = PyBytes_AsString(hashes);
        uint64_t hash = parent;
        for (size_t i = 0; i < blocks; i++) {
            hash = xxh3((const char *)tokens.buf + i * step, step, hash);
            memcpy(out + i * sizeof hash, &hash, sizeof hash);
        }
    }
    PyBuffer_Release(&tokens);
    return hashes;
}

/* None for anything but a list of plain ints that fit in a u32: Python handles the rest. */
static PyObject *pack_list(PyObject *module, PyObject *list)
{
    if (!PyList_CheckExact(list))
        Py_RETURN_NONE;
    Py_ssize_t count = PyList_Size(list);
    PyObject *packed = PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(uint32_t));
    if (!packed)
        return NULL;
    char *out = PyBytes_AsString(packed);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PyList_GetItem(list, i);
        int overflow;
        long long value = -1;
        if (PyLong_CheckExact(item))
            value = PyLong_AsLongLongAndOverflow(item, &overflow);
        if (value < 0 || value > UINT32_MAX) {
            Py_DECREF(packed);
            Py_RETURN_NONE;
        }
        uint32_t token = (uint32_t)value;
        memcpy(out + (size_t)i * sizeof token, &token, sizeof token);
    }
    return packed;
}

static int find_xxh3(PyObject *module)
{
    PyObject *package = PyImport_ImportModule("xxhash._xxhash");
    PyObject *name = package ? PyModule_GetFilenameObject(package) : NULL;
    PyObject *path = name ? PyUnicode_EncodeFSDefault(name) : NULL;
    Py_XDECREF(package);
    Py_XDECREF(name);
    if (!path)
        return -1;
    void *library = dlopen(PyBytes_AsString(path), RTLD_NOW | RTLD_NOLOAD);
    Py_DECREF(path);
    xxh3 = library ? dlsym(library, "XXH3_64bits_withSeed") : NULL;
    if (xxh3)
        return 0;
    PyErr_SetString(PyExc_ImportError, "the xxhash package does not export XXH3_64bits_withSeed");
    return -1;
}

static PyMethodDef functions[] = {
    {"chain", (PyCFunction)(void (*)(void))chain, METH_VARARGS | METH_KEYWORDS, NULL},
    {"pack_list", pack_list, METH_O, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "kvroute_common._hashing",
    .m_methods = functions,
    .m_slots = (PyModuleDef_Slot[]){{Py_mod_exec, find_xxh3}, {0}},
};

PyMODINIT_FUNC PyInit__hashing(void)
{
    return PyModuleDef_Init(&definition);
}
