"""litekiln's exceptions. Each also derives from the built-in that a caller would expect."""


class LitekilnError(Exception):
    """The base of every error that litekiln raises."""


class InvalidArgumentError(LitekilnError, ValueError):
    """A bad option, axis, layout or name."""


class LayerValidationError(LitekilnError, ValueError):
    """An operator's operands, options or shapes disagree with each other."""


class UnsupportedError(LitekilnError, NotImplementedError):
    """A valid operator that litekiln does not take. The message is the reason."""


class BackendUnavailableError(LitekilnError, RuntimeError):
    """A back end cannot start on this machine."""


class ExecutionError(LitekilnError, RuntimeError):
    """An inference failed, such as on an index that is out of range."""


class ParseError(LitekilnError, ValueError):
    """A model file is malformed, or uses something that its parser lacks."""


class ModelNotFoundError(LitekilnError, FileNotFoundError):
    """A model file does not exist."""


class FileAccessError(LitekilnError, OSError):
    """A file cannot be read or written."""


class MissingDependencyError(LitekilnError, ImportError):
    """A feature needs an extra that is not installed."""


class CodeGenerationUnavailableError(BackendUnavailableError):
    """This process cannot make machine code, whatever the options: LLVM or executable memory is missing."""


class ClRuntimeUnavailableError(BackendUnavailableError):
    """OpenCL cannot start: pyopencl, a driver or a working device is missing."""
