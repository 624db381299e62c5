"""The optional C extensions. Where one cannot be built, the install goes on without it."""

from setuptools import Extension, setup


def extension(name: str, sources: list[str], headers: list[str]) -> Extension:
    return Extension(
        name,
        sources=[f"native/{source}" for source in sources],
        depends=[f"native/{header}" for header in headers],
        define_macros=[("Py_LIMITED_API", "0x030B0000"), ("PY_SSIZE_T_CLEAN", None)],
        extra_compile_args=["-O2", "-fvisibility=hidden", "-fno-plt"],
        py_limited_api=True,
        optional=True,
    )


setup(
    ext_modules=[
        extension("kvroute_common._hashing", ["hashing_module.c"], []),
        extension(
            "kvroute_router.index._index",
            ["index_module.c", "index.c", "groups.c", "table.c"],
            ["index.h", "groups.h", "table.h"],
        ),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
