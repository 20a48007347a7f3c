"""What `loader.c` calls. Each function gets five integers, uses the first few, and returns one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from litekiln.graph.errors import ExecutionError, LitekilnError, UnsupportedError
from litekiln.kernels.host import CData, address_of, keep_forever
from litekiln.options import Options, idle_options, parse_options
from litekiln.partitioning.backends import Backends
from litekiln.partitioning.claim import Claim, decide
from litekiln.partitioning.partition import Partition
from litekiln.tflite.abi import constants, ffi
from litekiln.tflite.context import Context, find_stride, read_fragment, report_error
from litekiln.tflite.fast_invoke import Gate, native_invoke

_logger = logging.getLogger("litekiln")
_OK: int = constants.STATUS_OK

# What TfLite holds the address of. Daemon threads may still run them while Python exits, so they outlive it.
_plugins: dict[int, Plugin] = {}
_partitions: dict[int, tuple[Partition, Plugin]] = {}
_KERNEL_NAME = ffi.new("char[]", b"litekiln")
keep_forever((_plugins, _partitions, _KERNEL_NAME))


@dataclass
class Observation:
    """Their constants and contexts are the interpreter's memory, so use them only while that lives."""

    claims: list[Claim] = field(default_factory=list)  # one for each subgraph that has nodes
    partitions: list[Partition] = field(default_factory=list)
    is_timed: bool = False  # each partition gets a monitor, which keeps the times of its runs


_observation: ContextVar[Observation | None] = ContextVar("observation", default=None)


@contextlib.contextmanager
def observe(is_timed: bool = False) -> Iterator[Observation]:
    """Collect what litekiln does with the interpreters that this thread creates inside the block."""
    observation = Observation(is_timed=is_timed)
    token = _observation.set(observation)
    try:
        yield observation
    finally:
        _observation.reset(token)


class Plugin:
    """One delegate. It may serve any number of interpreters, on any threads."""

    def __init__(self, options: Options, callbacks: CData) -> None:
        self.options, self.backends, self._callbacks = options, Backends(options), callbacks
        self._delegate = ffi.new("TfLiteDelegate *")
        self._delegate.prepare = callbacks.claim
        self._delegate.flags = constants.ALLOW_DYNAMIC_TENSORS
        self.address = address_of(self._delegate)
        self._registration = ffi.new(
            "TfLiteRegistration *",
            {
                "init": callbacks.init,
                "free": callbacks.release,
                "prepare": callbacks.prepare,
                "invoke": self._invoke(),
                "custom_name": _KERNEL_NAME,
                "version": 1,
            },
        )
        self._handing_over: dict[CData, tuple[Context, Claim, weakref.WeakSet[Partition]]] = {}
        self._partition_numbers = itertools.count()

    def claim(self, subgraph: CData) -> None:
        is_strict = self.options.disable_tflite_runtime_fallback
        try:
            context = Context(subgraph, find_stride(subgraph))
            claim = decide(context.read(), self.options, context.preview)
        except Exception as error:
            if is_strict:
                raise
            _logger.warning("a subgraph stays with TfLite: %s", _describe(error))
            return
        if observation := _observation.get():
            observation.claims.append(claim)
        reasons = [
            f"node {node} ({claim.graph.operators[node].code!r}) stays with TfLite: {reason}"
            for node, reason in claim.refusals.items()
        ]
        for reason in reasons:
            _logger.info("%s", reason)
        if reasons and is_strict:
            raise UnsupportedError(f"fallback is disabled, but {reasons[0]}")
        _logger.info("claimed %d of %d nodes", len(claim.nodes), len(claim.subgraph.order))
        self._handing_over[subgraph] = context, claim, weakref.WeakSet()
        try:
            context.replace(claim.nodes, self._registration, self._delegate)
        finally:
            del self._handing_over[subgraph]

    def add_partition(self, subgraph: CData, params: CData) -> Partition:
        context, claim, siblings = self._handing_over[subgraph]
        gate = Gate(self._callbacks.finish)
        partition = Partition(context, claim, read_fragment(params), self.backends, self.options, gate)
        partition.siblings = siblings
        siblings.add(partition)
        if observation := _observation.get():
            observation.partitions.append(partition)
        is_timed = observation is not None and observation.is_timed
        if is_timed or self.options.watches_inferences or self.options.serialize_to_dot:
            from litekiln.diagnostics.monitor import Monitor

            number = next(self._partition_numbers)
            partition.monitor = Monitor(self.options, claim, partition.fragment.nodes, number, is_timed)
            weakref.finalize(partition, partition.monitor.finish)  # or at exit, whichever comes first
        return partition

    def _invoke(self) -> CData:
        if (name := self.backends.names[0]) != "CpuRef":  # whose programs have no native entry
            try:
                return ffi.cast("NodeFunction", native_invoke(self.backends.cache))
            except Exception as error:
                self.backends.report_failure(name, error)
        return self._callbacks.invoke


def _describe(error: Exception) -> str:
    """The message, and the place that raised it."""
    places, frames = [], error.__traceback__
    while frames is not None:
        code = frames.tb_frame.f_code
        if code.co_name not in ("require", "check", "_check"):
            places.append(
                f"at function {code.co_name} [{os.path.basename(code.co_filename)}:{frames.tb_lineno}]"
            )
        frames = frames.tb_next
    return f"{error if isinstance(error, LitekilnError) else repr(error)} {places[-1]}"


def _reporting(
    callback: Callable[[CData, int, int], int], failure: int = constants.STATUS_ERROR
) -> Callable[..., int]:
    """Turns an exception into TfLite's own kind of error."""

    @functools.wraps(callback)
    def guarded(address: int, subject: int, status: int, *_: int) -> int:
        context = ffi.cast("TfLiteContext *", address)
        try:
            return callback(context, subject, status)
        except Exception as error:
            _logger.debug("%s failed", callback.__name__, exc_info=True)
            report_error(context, f"litekiln: {_describe(error)}")
            return failure

    return guarded


def _configure_logging(level: int | None) -> None:
    if level is not None:
        _logger.setLevel(level)
        if not _logger.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("litekiln %(levelname)s: %(message)s"))
            _logger.addHandler(handler)


def create(keys: int, values: int, count: int, report: int, callbacks: int) -> int:
    try:
        options = parse_options(dict(zip(_texts(keys, count), _texts(values, count), strict=True)))
        _configure_logging(options.logging_severity)
        for warning in idle_options(options):
            _logger.warning("%s", warning)
        plugin = Plugin(options, ffi.cast("Callbacks *", callbacks))
    except Exception as error:
        if report:
            ffi.cast("ErrorReporter", report)(f"litekiln: {_describe(error)}\n".encode(errors="replace"))
        return 0
    _plugins[plugin.address] = plugin
    return plugin.address


def _texts(address: int, count: int) -> list[str]:
    array = ffi.cast("char **", address)
    return [os.fsdecode(ffi.string(array[position])) for position in range(count)]


def release(address: int, *_: int) -> int:
    """Drop a delegate or a partition. A partition keeps its delegate, whose struct TfLite still reads."""
    _partitions.pop(address, None)
    _plugins.pop(address, None)
    return _OK


@_reporting
def claim(context: CData, delegate: int, _: int) -> int:
    if context.tensor_count > 1:
        _plugins[delegate].claim(context)
    return _OK


@functools.partial(_reporting, failure=0)
def init(context: CData, address: int, _: int) -> int:
    params = ffi.cast("TfLiteDelegateParams *", address)
    plugin = _plugins[address_of(params.delegate)]
    partition = plugin.add_partition(context, params)
    _partitions[partition.gate.address] = partition, plugin
    return partition.gate.address


def _partition(node: int) -> Partition:
    address = address_of(ffi.cast("TfLiteNode *", node).user_data)
    if not address:  # TfLite takes no notice when `init` fails
        raise ExecutionError("this partition could not be created")
    return _partitions[address][0]


@_reporting
def prepare(context: CData, node: int, _: int) -> int:
    _partition(node).prepare()
    return _OK


@_reporting
def invoke(context: CData, node: int, status: int) -> int:
    _partition(node).invoke(status)
    return _OK
