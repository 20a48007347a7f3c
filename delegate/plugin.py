"""What `loader.c` calls. Each function gets five integers, uses the first few, and returns one.

While one runs, the loader holds back other threads' forks and the exceptions of signal handlers. So any
exception in here is litekiln's own.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from litekiln.graph.errors import (
    CodeGenerationUnavailableError,
    ExecutionError,
    LitekilnError,
    UnsupportedError,
)
from litekiln.kernels.host import CData, address_of, keep_forever, require_executable_memory
from litekiln.options import Options, idle_options, parse_options
from litekiln.partitioning.backends import Backends
from litekiln.partitioning.claim import Claim, Subgraph, decide
from litekiln.partitioning.partition import Partition
from litekiln.partitioning.variables import with_variables
from litekiln.tflite.abi import constants, ffi
from litekiln.tflite.context import Context, find_stride, read_fragment, report_error
from litekiln.tflite.fast_invoke import Dispatcher, node_functions
from litekiln.tflite.offers import Identity, Offer, Preview
from litekiln.tflite.repeated_offers import FirstOffer, FirstOffers

_logger = logging.getLogger("litekiln")
_OK: int = constants.STATUS_OK

_KERNEL_NAME = ffi.new("char[]", b"litekiln")

# What TfLite holds the address of. Daemon threads may still run them while Python exits, so they outlive it.
_plugins: dict[int, Plugin] = {}
_partitions: dict[int, Kernel] = {}
keep_forever((_plugins, _partitions, _KERNEL_NAME))


class Kernel(NamedTuple):
    """A partition that TfLite holds. It keeps its delegate alive, whose struct TfLite still reads."""

    partition: Partition
    plugin: Plugin


class Handover(NamedTuple):
    """A subgraph while TfLite is replacing its claimed nodes with partitions."""

    context: Context
    claim: Claim
    first_offer: FirstOffer


@dataclass
class Observation:
    """What litekiln did with some interpreters. It points into their memory, so it must not outlive them."""

    claims: list[Claim] = field(default_factory=list)  # one for each subgraph that has nodes
    partitions: list[Partition] = field(default_factory=list)
    is_timed: bool = False  # each partition gets a monitor, which keeps the times of its runs


_observation: ContextVar[Observation | None] = ContextVar("observation", default=None)


@contextlib.contextmanager
def observe(is_timed: bool = False) -> Iterator[Observation]:
    """Collect what litekiln does with the interpreters that this thread creates inside the block.

    There, a delegate that cannot generate code fails to load, or a tool would report on TfLite instead.
    """
    observation = Observation(is_timed=is_timed)
    token = _observation.set(observation)
    try:
        yield observation
    finally:
        _observation.reset(token)


class Plugin:
    """One delegate. It may serve any number of interpreters, on any threads."""

    def __init__(self, options: Options, callbacks: CData) -> None:
        self.options, self.callbacks = options, callbacks
        self._delegate = ffi.new("TfLiteDelegate *")
        self._delegate.prepare = callbacks.claim
        self._delegate.flags = constants.ALLOW_DYNAMIC_TENSORS
        self.address = address_of(self._delegate)
        self._handovers: dict[CData, Handover] = {}  # by the subgraph's TfLiteContext
        # For a subgraph that is yet to be offered: the claim that runs its nodes already.
        self._absorbed = weakref.WeakValueDictionary[Identity, Claim]()
        self._partition_numbers = itertools.count()
        self._first_offers = FirstOffers()
        self._is_usable = True
        try:
            self._backends = Backends(options)
            self._registration = self._register_kernel()
        except CodeGenerationUnavailableError as error:
            self._stand_aside(error)

    def claim(self, subgraph: CData) -> None:
        """Take from TfLite the nodes of one subgraph that litekiln can run."""
        if not self._can_run():
            return
        try:
            context = Context(subgraph, find_stride(subgraph))
            first_offer = self._first_offers.recall(context.address, context.was_delegated)
            context.first_shapes = first_offer.shapes
            offer = Offer(context, self._decide)
            if self._absorbed.pop(offer.identity, None):  # it never runs by itself, so nothing is compiled
                self._report(Claim(offer.subgraph))
                return
            claim = self._answer(offer)
        except Exception as error:
            if self.options.disable_tflite_runtime_fallback:
                raise
            _logger.warning("a subgraph stays with TfLite: %s", _describe(error))
            return
        self._report(claim)
        self._handovers[subgraph] = Handover(context, claim, first_offer)
        try:
            context.replace(claim.nodes, self._registration, self._delegate)
        finally:
            del self._handovers[subgraph]

    def _decide(self, subgraph: Subgraph, preview: Preview) -> Claim:
        compiles_each_shape = self._backends.for_free_sizes() is None
        return decide(subgraph, self.options, preview, compiles_each_shape)

    def _answer(self, offer: Offer) -> Claim:
        claim = offer.claim()
        absorbed, needed = offer.callees(claim)
        self._absorbed.update(dict.fromkeys(absorbed, claim))
        for identity in needed:
            self._absorbed.pop(identity, None)
        return claim

    def add_partition(self, subgraph: CData, params: CData) -> Partition:
        """Create one of the partitions that TfLite has made of the nodes being claimed."""
        context, claim, first_offer = self._handovers[subgraph]
        dispatcher = Dispatcher(self.callbacks)
        fragment = with_variables(read_fragment(params), claim.graph)
        partition = Partition(context, claim, fragment, self._backends, self.options, dispatcher)
        partition.histories = first_offer.histories[fragment]
        if observation := _observation.get():
            observation.partitions.append(partition)
        is_timed = observation is not None and observation.is_timed
        if is_timed or self.options.watches_inferences or self.options.serialize_to_dot:
            from litekiln.diagnostics.monitor import Monitor

            number = next(self._partition_numbers)
            partition.monitor = Monitor(self.options, claim, partition.fragment.nodes, number, is_timed)
            weakref.finalize(partition, partition.monitor.finish)  # or at exit, whichever comes first
        return partition

    def _register_kernel(self) -> CData:
        """The TfLiteRegistration of the node that stands for a partition."""
        registration = ffi.new("TfLiteRegistration *", {"custom_name": _KERNEL_NAME, "version": 1})
        registration.init = self.callbacks.init
        registration.free = self.callbacks.release
        registration.prepare = self.callbacks.prepare
        registration.invoke = self.callbacks.invoke
        if self._backends.generates_code:
            try:
                native = node_functions(self._backends.cache)
                registration.prepare = ffi.cast("NodeFunction", native["prepare"])
                registration.invoke = ffi.cast("NodeFunction", native["invoke"])
            except Exception as error:  # then no model's code could be generated either
                raise CodeGenerationUnavailableError(f"LLVM does not work: {_describe(error)}") from error
        return registration

    def _can_run(self) -> bool:
        """Whether claimed nodes would run. A process may enter its sandbox after loading litekiln."""
        if self._is_usable and self._backends.generates_code:
            try:
                require_executable_memory()
            except CodeGenerationUnavailableError as error:
                self._stand_aside(error)
        return self._is_usable

    def _stand_aside(self, error: CodeGenerationUnavailableError) -> None:
        """Claim nothing from now on, or raise the error where TfLite's kernels are not what is wanted."""
        if self.options.disable_tflite_runtime_fallback or _observation.get():
            raise error
        self._is_usable = False
        _logger.warning("%s; models stay with TfLite", error)

    def _report(self, claim: Claim) -> None:
        """Log why each node stays with TfLite, and raise an error if the options allow none to."""
        if observation := _observation.get():
            observation.claims.append(claim)
        reasons = [
            f"node {node} ({claim.graph.operators[node].code!r}) stays with TfLite: {reason}"
            for node, reason in claim.refusals.items()
        ]
        for reason in reasons:
            _logger.info("%s", reason)
        if reasons and self.options.disable_tflite_runtime_fallback:
            raise UnsupportedError(f"fallback is disabled, but {reasons[0]}")
        _logger.info("claimed %d of %d nodes", len(claim.nodes), len(claim.subgraph.order))


def _describe(error: Exception) -> str:
    """The error's message, and the place that raised it."""
    places = [
        f"at function {frame.f_code.co_name} [{os.path.basename(frame.f_code.co_filename)}:{line}]"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name not in ("require", "check", "_check")
    ]
    return f"{error if isinstance(error, LitekilnError) else repr(error)} {places[-1]}"


def _reporting(
    callback: Callable[[CData, int, int], int], failure: int = constants.STATUS_ERROR
) -> Callable[..., int]:
    """Wrap a callback so that an exception becomes a message to TfLite, and the result `failure`."""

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
    """The address of a new TfLiteDelegate with these `count` options, or 0 after a message to `report`."""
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
    """Drop the delegate or the partition that TfLite knows by this address."""
    _partitions.pop(address, None)
    _plugins.pop(address, None)
    return _OK


@_reporting
def claim(context: CData, delegate: int, _: int) -> int:
    if context.tensor_count > 1:  # a node needs two tensors, and so does finding their stride
        _plugins[delegate].claim(context)
    return _OK


@functools.partial(_reporting, failure=0)
def init(context: CData, address: int, _: int) -> int:
    params = ffi.cast("TfLiteDelegateParams *", address)
    plugin = _plugins[address_of(params.delegate)]
    partition = plugin.add_partition(context, params)
    _partitions[partition.dispatcher.address] = Kernel(partition, plugin)
    return partition.dispatcher.address


def _kernel(node: int) -> Kernel:
    address = address_of(ffi.cast("TfLiteNode *", node).user_data)
    if not address:  # TfLite takes no notice when `init` fails
        raise ExecutionError("this partition could not be created")
    return _partitions[address]


@_reporting
def prepare(context: CData, node: int, _: int) -> int:
    partition, plugin = _kernel(node)
    partition.prepare(plugin.callbacks.is_interrupted)
    return _OK


@_reporting
def invoke(context: CData, node: int, status: int) -> int:
    _kernel(node).partition.invoke(status)
    return _OK
