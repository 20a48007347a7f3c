"""Decides whether a model's outputs are right, for one set of inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from litekiln.analysis.differences import (
    Difference,
    Leeway,
    difference,
    finite_distances,
    is_numeric,
    magnitudes,
    typical,
)
from litekiln.analysis.rounding import NOISE_PER_TOLERANCE, inexact_tensors, with_noise
from litekiln.analysis.session import Session, Subject
from litekiln.graph.errors import ExecutionError, LitekilnError
from litekiln.graph.tensor import Array
from litekiln.graph.writer import write_model

_TRIALS = 24
_SPREAD_PER_MEDIAN_ERROR = 4


class Judge:
    """Compares outputs with those of a peer: the reference kernels, or else stock TfLite.

    An output that has no exact answer may also be as far off as stock TfLite is, and as far as it moves in
    trials with noise (see `rounding`).
    """

    def __init__(
        self, subject: Subject, inputs: Sequence[Array], threads: int, tolerance: float, is_reference: bool
    ) -> None:
        self._subject = subject
        self._inputs = inputs
        self._threads = threads
        self._tolerance = tolerance
        self._is_reference = is_reference
        self._peer = Session(subject, None, threads, is_reference=is_reference)
        self.expected = self._peer.infer(inputs)
        self.has_estimated_from_stock = False  # since trials could not run
        self._spreads = [np.zeros(want.shape) for want in self.expected]
        self._trials = self._widen_spreads()

    @cached_property
    def stock(self) -> list[Array] | None:
        """Stock TfLite's outputs, unless it is itself the peer or cannot run the model."""
        if self._is_reference:
            with contextlib.suppress(ExecutionError):
                return Session(self._subject, None, self._threads).infer(self._inputs)
        return None

    def differences(self, results: Sequence[Array]) -> list[Difference]:
        """Trials only widen the bounds, so they stop as soon as the results lie within them."""
        found = self.strict_differences(results)
        if all(each.agrees for each in found):
            return found
        doubtful = [place for place in self._inexact_outputs() if not found[place].agrees]
        while doubtful:
            has_more_trials = next(self._trials, False)
            for place in doubtful:
                want = self.expected[place]
                found[place] = difference(results[place], want, self._tolerance, self._leeway(place))
            doubtful = [place for place in doubtful if has_more_trials and not found[place].agrees]
        return found

    def strict_differences(self, results: Sequence[Array]) -> list[Difference]:
        pairs = zip(results, self.expected, strict=True)
        return [difference(got, want, self._tolerance) for got, want in pairs]

    def _inexact_outputs(self) -> list[int]:
        """Their positions. For a NaN or an infinity, any operator may follow stock TfLite."""
        inexact = inexact_tensors(self._subject.model, self._subject.entry.subgraph)
        are_inputs_finite = all(map(_is_finite, self._inputs))
        places = []
        for place, tensor in enumerate(self._subject.graph.outputs):
            is_finite = are_inputs_finite and _is_finite(self._stock_or_expected(place))
            if is_numeric(self.expected[place]) and (tensor in inexact or not is_finite):
                places.append(place)
        return places

    def _leeway(self, place: int) -> Leeway:
        return Leeway(self._stock_or_expected(place), self._spreads[place])

    def _stock_or_expected(self, place: int) -> Array:
        want = self.expected[place]
        return self.stock[place] if self.stock and self.stock[place].shape == want.shape else want

    def _widen_spreads(self) -> Iterator[bool]:
        """Each step runs one more trial."""
        try:
            for moves in self._moves_under_noise():
                for place, distances in moves.items():
                    self._spreads[place] = np.maximum(self._spreads[place], distances)
                yield True
        except LitekilnError:  # the model cannot be rewritten, or its shapes change while it runs
            self._estimate_from_stock()

    def _moves_under_noise(self) -> Iterator[dict[int, Array]]:
        """For each trial, how far the elements of each inexact output moved."""
        subject = self._subject
        # Stock TfLite is far quicker, but its integers differ, and with them the floats that lie near a tie.
        has_integers = any(operator.code == "QUANTIZE" for operator in subject.graph.operators)
        is_reference = self._is_reference and (has_integers or self.stock is None)
        baseline = self.expected if is_reference else self.stock or self.expected
        places = self._inexact_outputs()
        for seed in range(_TRIALS):
            model = with_noise(subject.model, self._peer.shape, self._tolerance, seed)
            noisy = replace(subject, content=write_model(model))
            results = Session(noisy, None, self._threads, is_reference=is_reference).infer(self._inputs)
            yield {
                place: finite_distances(results[place], baseline[place])
                for place in places
                if results[place].shape == baseline[place].shape == self.expected[place].shape
            }

    def _estimate_from_stock(self) -> None:
        """Without trials, all the floats of a tensor get one spread, which goes by medians."""
        self.has_estimated_from_stock = True
        for place in self._inexact_outputs():
            want = self.expected[place]
            if want.dtype.kind in "fc":
                stock_error = typical(finite_distances(self._stock_or_expected(place), want))
                rounding = self._tolerance * NOISE_PER_TOLERANCE * typical(magnitudes(want))
                spread = _SPREAD_PER_MEDIAN_ERROR * stock_error + rounding
                self._spreads[place] = np.maximum(self._spreads[place], spread)


def _is_finite(values: Array) -> bool:
    return values.dtype.kind not in "fc" or bool(np.isfinite(values).all())
