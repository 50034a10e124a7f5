"""Numba decorators: kernels cached on disk, their callees, and methods on named tuples."""

import functools
import hashlib
import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numba
import platformdirs
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.runtime import rtsys
from numba.extending import overload_method, register_jitable


class _Fragment(JITCodeLibrary):  # type: ignore[misc]
    """A library that skips code generation: each calling kernel optimizes its own copy."""

    codegen = SimpleNamespace(set_env=lambda *_: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _FragmentCompiler(Compiler):  # type: ignore[misc]
    """Compiles a callee to a `_Fragment`. Numba would emit machine code at every call level."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Fragment(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


def _is_search_function(function: Callable[..., Any]) -> bool:
    return function.__module__.startswith("esslocal.search.")


def _get_callee_options(function: Callable[..., Any], allocates: bool) -> dict[str, Any]:
    """Return the Numba options for a function that kernels call.

    Only the search nests calls deeply enough to gain from fragments; they slow SURF down. Unless
    the function `allocates`, reference counting is off, so passing a tuple of arrays is free.
    """
    compiler = _FragmentCompiler if _is_search_function(function) else Compiler
    options = {"error_model": "numpy", "pipeline_class": compiler}
    return options if allocates else options | {"_nrt": False, "forceinline": True}


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba's cache of one kernel, with faster loading and process-safe writing."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Load machine code with only the runtime. Numba would import its compiler and SciPy."""
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        """Save under a lock, lest two signatures share one file. Write errors are ignored."""
        from filelock import FileLock

        with suppress(OSError), FileLock(Path(self.cache_path, "lock")):
            super().save_overload(sig, data)


@functools.cache
def _create_cache_directory(package: Path) -> Path | None:
    """Return a cache directory keyed by every source file under `package`, or None if read-only.

    Numba's own key covers only the kernel's file, and so misses an edit to a callee.
    """
    sources = [Path(__file__), *sorted(package.rglob("*.py"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    root = numba.config.CACHE_DIR or platformdirs.user_cache_dir("esslocal")
    directory = Path(root, f"{package.name}-{numba.__version__}-{digest.hexdigest()[:16]}")
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return directory if os.access(directory, os.W_OK) else None


def _get_source_directory(function: Callable[..., Any]) -> Path:
    """Return the directory with all the code that a kernel can call: for `search`, all of it."""
    if _is_search_function(function):
        return Path(__file__).parents[1] / "search"
    return Path(inspect.getfile(function)).parent


def kernel[Function: Callable[..., Any]](
    function: Function, *, cache: bool = True, **options: Any
) -> Function:
    """Compile `function` on first use, without the GIL, and cache the machine code on disk."""
    compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
    if cache and (directory := _create_cache_directory(_get_source_directory(function))):
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(directory)
        try:
            compiled._cache = _Cache(function)
        finally:
            numba.config.CACHE_DIR = previous
    return cast(Function, compiled)


def fast_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a `kernel` with all fast-math optimizations. Never use it for a bound."""
    return kernel(function, fastmath=True)


def summing_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a `kernel` that may reorder sums, but keeps IEEE semantics for NaN and infinity."""
    return kernel(function, fastmath={"reassoc"})


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call `function`, which must not allocate. Python callers run it uncompiled."""
    return cast(
        Function, register_jitable(**_get_callee_options(function, allocates=False))(function)
    )


def allocator[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call `function`, like `helper`, but allow it to allocate arrays."""
    return cast(
        Function, register_jitable(**_get_callee_options(function, allocates=True))(function)
    )


def methods[Class: type](cls: Class) -> Class:
    """Let kernels call the public methods of a `NamedTuple` class.

    This gives generic code with static dispatch that, unlike function arguments, closures and
    `jitclass`, caches on disk. Like a `helper`, such a method must not allocate. Its name
    shadows a field of that name in every named tuple.
    """
    for name, member in vars(cls).items():
        if (
            inspect.isfunction(member)
            and not name.startswith("_")
            and name not in _registered_methods
        ):
            _registered_methods.add(name)
            _register_method(member)
    return cls


_registered_methods: set[str] = set()


def _register_method(method: Callable[..., Any]) -> None:
    """Register a method's name for all classes, which must give it the same parameters."""

    @functools.wraps(method)
    def get_implementation(self: Any, *arguments: Any) -> Any:
        return getattr(self.instance_class, method.__name__, None)

    named_tuple, options = numba.types.BaseNamedTuple, _get_callee_options(method, allocates=False)
    overload_method(named_tuple, method.__name__, strict=False, jit_options=options)(
        get_implementation
    )
