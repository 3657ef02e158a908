/* The Python face of klom.c: checks every buffer, then runs without the GIL. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <stdlib.h>
#include <string.h>

#include "klom.h"

enum { P, P_ROWS, Q, Q_ROWS, LOG_COUNT, SCORES, FLAGS, N_BUFFERS };

static const struct {
    int ndim;
    Py_ssize_t itemsize;
    const char *formats;
    int request;
} EXPECTED[N_BUFFERS] = {
    [P] = {2, 4, "f", PyBUF_STRIDES},
    [P_ROWS] = {1, 8, "lq", PyBUF_C_CONTIGUOUS},
    [Q] = {2, 4, "f", PyBUF_STRIDES},
    [Q_ROWS] = {1, 8, "lq", PyBUF_C_CONTIGUOUS},
    [LOG_COUNT] = {1, 8, "d", PyBUF_C_CONTIGUOUS},
    [SCORES] = {1, 8, "d", PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE},
    [FLAGS] = {1, 1, "B", PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE},
};

static int fail(const char *message)
{
    PyErr_SetString(PyExc_ValueError, message);
    return -1;
}

static int point_at_rows(const Py_buffer *matrix, const Py_buffer *indices, const float **rows)
{
    if (matrix->shape[1] > 1 && matrix->strides[1] != sizeof(float))
        return fail("the samples of a model must be contiguous");
    for (Py_ssize_t i = 0; i < indices->shape[0]; i++) {
        const int64_t row = ((const int64_t *)indices->buf)[i];
        if (row < 0 || row >= matrix->shape[0])
            return fail("row index out of range");
        rows[i] = (const float *)((const char *)matrix->buf + row * matrix->strides[0]);
    }
    return 0;
}

static int run_on_buffers(const KlomKernel *kernel, const Py_buffer *buffers, int rescale)
{
    for (int i = 0; i < N_BUFFERS; i++)
        if (buffers[i].ndim != EXPECTED[i].ndim || buffers[i].itemsize != EXPECTED[i].itemsize ||
            strlen(buffers[i].format) != 1 || !strchr(EXPECTED[i].formats, buffers[i].format[0]))
            return fail("an array has the wrong type or number of axes");
    const Py_ssize_t n_p = buffers[P_ROWS].shape[0], n_q = buffers[Q_ROWS].shape[0], n = buffers[P].shape[1];
    if (buffers[Q].shape[1] != n || buffers[SCORES].shape[0] != n || buffers[FLAGS].shape[0] != n)
        return fail("the arrays disagree on the number of samples");
    const Py_ssize_t most = n_p > n_q ? n_p : n_q;
    if (n_p == 0 || n_q == 0 || most > INT32_MAX || buffers[LOG_COUNT].shape[0] <= most)
        return fail("each side needs a model, and the table a logarithm for every count");

    const float **rows = malloc((size_t)(n_p + n_q) * sizeof(*rows));
    if (!rows)
        return PyErr_NoMemory(), -1;
    int status = point_at_rows(&buffers[P], &buffers[P_ROWS], rows);
    if (status == 0)
        status = point_at_rows(&buffers[Q], &buffers[Q_ROWS], rows + n_p);
    if (status == 0) {
        const KlomJob job = {
            rows, n_p, n_q, n, buffers[LOG_COUNT].buf, rescale, buffers[SCORES].buf, buffers[FLAGS].buf,
        };
        Py_BEGIN_ALLOW_THREADS
        status = kernel->run(&job);
        Py_END_ALLOW_THREADS
        if (status != 0)
            PyErr_NoMemory();
    }
    free(rows);
    return status;
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    PyObject *arrays[N_BUFFERS];
    int rescale;
    if (!PyArg_ParseTuple(args, "sOOOOOpOO", &name, &arrays[P], &arrays[P_ROWS], &arrays[Q], &arrays[Q_ROWS],
                          &arrays[LOG_COUNT], &rescale, &arrays[SCORES], &arrays[FLAGS]))
        return NULL;

    KlomKernel kernel = klom_kernel(0);
    for (size_t place = 1; kernel.name && strcmp(kernel.name, name) != 0; place++)
        kernel = klom_kernel(place);
    if (!kernel.name)
        return PyErr_Format(PyExc_ValueError, "this processor has no %s kernel", name);

    Py_buffer buffers[N_BUFFERS];
    int held = 0;
    while (held < N_BUFFERS &&
           PyObject_GetBuffer(arrays[held], &buffers[held], EXPECTED[held].request | PyBUF_FORMAT) == 0)
        held++;
    const int status = held == N_BUFFERS ? run_on_buffers(&kernel, buffers, rescale) : -1;
    while (held > 0)
        PyBuffer_Release(&buffers[--held]);
    return status == 0 ? Py_NewRef(Py_None) : NULL;
}

static PyObject *kernels(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    PyObject *names = PyList_New(0);
    for (size_t place = 0; names && klom_kernel(place).name; place++) {
        PyObject *name = PyUnicode_FromString(klom_kernel(place).name);
        if (!name || PyList_Append(names, name) != 0)
            Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyMethodDef METHODS[] = {
    {"run", run, METH_VARARGS, "Write KL(p || q) and the flags of each sample."},
    {"kernels", kernels, METH_NOARGS, "The kernels that this processor can run, widest first."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef MODULE = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = METHODS};

PyMODINIT_FUNC PyInit__kernel(void)
{
    return PyModule_Create(&MODULE);
}
