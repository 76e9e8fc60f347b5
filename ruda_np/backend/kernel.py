"""Two tiers: a portable kernel, and the tuned form that a backend may put in its place."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Concatenate, Generic, ParamSpec, TypeVar

from ruda_np.backend.protocol import Backend

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Kernel(Generic[Arguments, Result]):
    """A function on arrays, whose first argument is the backend that chooses its form.

    The tuned form of `portable.norms.rms_norm_forward` is `norms.rms_norm_forward` in the
    backend's `tuned_package`. It has the same signature, and hands what it does not cover to
    `.portable`.
    """

    def __init__(self, portable: Callable[Concatenate[Backend, Arguments], Result]) -> None:
        self.portable = portable
        self.family = portable.__module__.rpartition(".")[2]
        self.name = portable.__name__
        self._forms: dict[str | None, Callable[Concatenate[Backend, Arguments], Result]] = {
            None: portable
        }
        functools.update_wrapper(self, portable)

    def __call__(
        self, backend: Backend, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        form = self._forms.get(backend.tuned_package) or self.form_for(backend)
        return form(backend, *args, **kwargs)

    def form_for(self, backend: Backend) -> Callable[Concatenate[Backend, Arguments], Result]:
        """The backend's tuned form if it has one, otherwise the portable form."""
        package = backend.tuned_package
        if package not in self._forms:
            path = f"{package}.{self.family}"
            module = importlib.import_module(path) if importlib.util.find_spec(path) else None
            form = getattr(module, self.name, self)
            # A module that only imports this kernel replaces nothing.
            self._forms[package] = self.portable if form is self else form
        return self._forms[package]


def kernel(
    portable: Callable[Concatenate[Backend, Arguments], Result],
) -> Kernel[Arguments, Result]:
    """Mark a portable function as one that backends may replace."""
    return Kernel(portable)
