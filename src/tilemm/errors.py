"""The exceptions that tilemm raises. Each message gives the cause and the remedy."""

COMPILE_BACKEND = 'torch.compile(model, backend="tilemm")'  # the remedy for torch code that is not a plain function


class Error(Exception):
    """The base of every error that tilemm raises."""


class ShapeError(Error, ValueError):
    """Shapes that do not fit, or an `out` that cannot take the result."""


class OptionError(Error, ValueError):
    """An option that is unknown, has a wrong value, or cannot run on this device."""


class DTypeError(Error, TypeError):
    """A number type that is not supported, or two that cannot be mixed."""


class TraceError(Error, TypeError):
    """A function, or an argument of one, that cannot be turned into a program."""


class DeviceError(Error, RuntimeError):
    """A missing driver or compiler, arrays on the wrong device, or a failure on the device."""


def counted(count: int, noun: str, plural: str = "") -> str:
    """For messages: "1 launch", "2 launches"."""
    return f"1 {noun}" if count == 1 else f"{count} {plural or noun + 's'}"
