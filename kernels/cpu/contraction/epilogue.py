"""A Contract's epilogue, specialised to its weights: what the sums start from, and what finishes them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.kernels.cpu.targets.target import Target
from litekiln.kernels.cpu.vectors.requantize_fma import Fit, can_fit, fit
from litekiln.kernels.cpu.vectors.strength_reduce import (
    Form,
    fitted_result,
    form_for,
    resolve_requantizations,
    simplify,
)
from litekiln.kernels.ir.evaluate import evaluate
from litekiln.kernels.ir.expression import FLOAT32, INT32, Expr, axes, cast, total
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Contract
from litekiln.kernels.ir.traversal import substitute, walk
from litekiln.kernels.ir.zero_points import input_zero_offsets

# What a tile's registers hold when its loop ends.
INTEGER_SUMS, FLOAT_SUMS = total(INT32, INT32.limits), total(FLOAT32, (0, 0))


class Epilogue:
    """`weights` is [channels, taps], less the zero point, or None if they arrive at run time.

    A channel that `is_constant` has the same result for any input. Its sums take its weights for zeros.
    """

    def __init__(self, contract: Contract, weights: Array | None, target: Target) -> None:
        self._target, self._channel = target, axes(contract.output.shape)[3]
        self._channels = contract.output.shape[3]
        self._root = simplify(contract.epilogue, target)
        self.sums = FLOAT_SUMS if contract.accumulator.is_float else INTEGER_SUMS
        self._biased = next((part for part in walk(self._root) if part.op is Op.TOTAL), self.sums)
        self._start: Array = np.zeros(
            self._channels, np.float32 if contract.accumulator.is_float else np.int64
        )
        self._fit: Fit | None = None
        self.is_constant: Array = np.zeros(self._channels, bool)
        self._expressions: dict[Form, Expr] = {}
        if contract.accumulator.is_float:
            self._take_bias(None)
        elif weights is not None:
            self._specialise_integers(contract, weights)

    def _sole_reader(self, value: Expr) -> Expr | None:
        readers = [part for part in walk(self._root) if value in part.args]
        return readers[0] if len(readers) == 1 else None

    def _take_bias(self, headroom: Array | None) -> None:
        """Move a constant that is added to each channel's total into the start of its sums."""
        addition = self._sole_reader(self._biased)
        if addition is None or addition.op is not Op.ADD:
            return
        left, right = addition.args
        bias = right if left is self._biased else left
        if not bias.uses & ~self._channel.uses:
            known = {self._channel: np.arange(self._channels, dtype=np.int32)} if bias.uses else {}
            values = np.broadcast_to(evaluate(bias, known, {}), self._channels)
            if headroom is None or (np.abs(values.astype(np.float64)) < headroom).all():
                self._start, self._biased = self._start + values, addition

    def _specialise_integers(self, contract: Contract, weights: Array) -> None:
        below, above = (end - contract.input_zero for end in contract.input.limits)
        sums = weights.sum(1, dtype=np.int64)
        positive = weights.clip(min=0).sum(1, dtype=np.int64)
        least = below * positive + above * (sums - positive)
        greatest = above * positive + below * (sums - positive)
        self._take_bias(None if contract.accumulator is INT32 else 2**31 - np.maximum(-least, greatest))
        scaling = self._sole_reader(self._biased)
        if scaling is not None and self._can_fit(scaling):
            self._fit = fit(scaling.detail, self._start + least, self._start + greatest)
            self.is_constant = self._fit.is_constant
            self._start = np.where(self._fit.is_constant, self._start + least, self._start)
        offsets = input_zero_offsets(weights, contract.input_zero, axis=1)
        self._start = self._start + np.where(self.is_constant, 0, offsets)

    def _can_fit(self, scaling: Expr) -> bool:
        if scaling.op is not Op.REQUANTIZE or not self._target.has_fused_multiply_add:
            return False
        is_by_channel = len(scaling.detail.mantissas) == 1 or scaling.args[1] is self._channel
        return is_by_channel and scaling.args[0] is self._biased and can_fit(scaling.detail)

    def take_factors(self) -> Array:
        """What to multiply each channel's weights by, so that no form needs a factor. Call it first."""
        if self._fit is None or not self._fit.factor.all():
            return np.ones(self._channels, np.int64)
        factors = self._fit.factor
        self._start = self._start * factors
        self._fit = replace(self._fit, start=self._fit.start * factors, factor=np.ones_like(factors))
        return factors

    @property
    def likeliest_form(self) -> Form:
        return Form(self._fit is not None and bool(self._fit.factor.any()))

    def forms(self, tiles: list[slice], is_negligible: bool) -> list[Form]:
        """The form of each tile of channels. If the epilogue's time is negligible, few forms are better."""
        if self._fit is None:
            return [Form(False)] * len(tiles)
        forms = [form_for(self._fit, tile) for tile in tiles]
        dearest = Form(True, any(form.has_factor for form in forms), any(form.is_wide for form in forms))
        return [dearest if is_negligible and form.is_fitted else form for form in forms]

    def start(self, tiles: list[slice], forms: list[Form]) -> Array:
        start = self._start.copy()
        for tile, form in zip(tiles, forms, strict=True):
            if self._fit is not None and form.is_fitted:
                start[tile] += self._fit.start[tile]
        return start.astype(self.sums.dtype.numpy)

    def expression(self, form: Form) -> Expr:
        """The output element, in terms of `sums`."""
        if form not in self._expressions:
            replacement = {self._biased: cast(self.sums, self._biased.dtype)}
            if self._fit is not None and form.is_fitted:
                scaling = self._sole_reader(self._biased)
                assert scaling is not None
                replacement = {
                    scaling: fitted_result(self.sums, self._channel, self._fit, form, scaling.detail)
                }
            self._expressions[form] = resolve_requantizations(
                substitute(self._root, replacement), self._target
            )
        return self._expressions[form]
