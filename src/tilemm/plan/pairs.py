"""Two 16-bit results that alternate in memory are stored as one of 32 bits, and so in whole lines."""

from __future__ import annotations

import itertools
from dataclasses import replace

from tilemm.fusion.formula import Output, Step
from tilemm.ir.dtypes import UINT32
from tilemm.plan.problem import Problem


def with_paired_results(problem: Problem) -> Problem:
    for (i, even), (j, odd) in itertools.permutations(enumerate(problem.results), 2):
        alternate = even.dtype.size == even.column_stride == 2 and odd == even._replace(offset=even.offset + 1)
        if alternate and not any(number % 2 for number in (even.misalignment // 2, even.offset, *even.strides)):
            formula, kept = problem.formula, [n for n in range(len(problem.results)) if n not in (i, j)]
            if any(formula.steps[formula.outputs[n].step].dtype.compute is not even.dtype.compute for n in (i, j)):
                continue
            pair = Step("pair", (formula.outputs[i].step, formula.outputs[j].step), UINT32, even.dtype.cuda)
            outputs = (*(formula.outputs[n] for n in kept), Output(len(formula.steps), UINT32))
            both = even._replace(dtype=UINT32, offset=even.offset // 2, strides=tuple(s // 2 for s in even.strides))
            formula = replace(formula, steps=(*formula.steps, pair), outputs=outputs)
            return with_paired_results(
                replace(problem, formula=formula, results=(*(problem.results[n] for n in kept), both))
            )
    return problem
