"""The one place where tests look inside Typer's flags."""


def value_type(flag):
    """Such as `int`, `list[str]` or a `Literal` of the choices."""
    return flag.type_descriptor.annotation
