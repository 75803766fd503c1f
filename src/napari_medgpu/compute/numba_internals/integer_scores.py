"""The products of 16-bit points and centres, as AVX2 instructions. cluster/integers_cpu.py describes them.

Numba's cache does not see a change here, so change that file too.
"""

import math
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16  # the points whose products are held in registers
GROUP = 4  # and the centres
STEP, WEIGHT, BIAS = range(3)
"""What is kept of a point or a centre: its value for a 1, its factor in the bound on the error, and |c|^2 / 2."""


def has_avx2() -> bool:
    settings: Any = config
    if settings.CPU_NAME or settings.CPU_FEATURES is not None or not settings.ENABLE_AVX:
        return False  # Numba was told to compile for another processor
    try:
        return bool(binding.get_host_cpu_features().get("avx2"))
    except RuntimeError:  # LLVM cannot tell on this system
        return False


def _score_strip(typing: Any, x: Any, x_terms: Any, c: Any, c_terms: Any, scores: Any, ranks: Any) -> Any:
    """Fill a strip of points' (centres, lanes) scores, and as (3, lanes) the least, the next, and the least's centre.

    It is written as LLVM's vector instructions, since no loop of Numba's keeps a tile of sums in registers.
    """

    def emit(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        arrays = [
            context.make_array(kind)(context, build, x) for kind, x in zip(signature.args, arguments, strict=True)
        ]
        x, x_terms, c, c_terms, scores, ranks = (array.data for array in arrays)
        groups, pairs = cgutils.unpack_tuple(build, arrays[2].shape)[:2]
        word = ir.IntType(32)
        single = ir.FloatType()
        index = groups.type
        words = ir.VectorType(word, LANES)
        floats = ir.VectorType(single, LANES)

        def at(data: Any, kind: Any, place: Any, times: int = 1, plus: int = 0) -> Any:
            return build.gep(
                build.bitcast(data, kind.as_pointer()), [build.add(build.mul(place, index(times)), index(plus))]
            )

        def spread(value: Any) -> Any:
            vector = build.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, word(0))
            return build.shuffle_vector(vector, vector, words([0] * LANES))

        eight = ir.VectorType(word, 8)
        shorts = ir.VectorType(ir.IntType(16), 16)
        multiply = cgutils.get_or_insert_function(
            build.module, ir.FunctionType(eight, [shorts] * 2), "llvm.x86.avx2.pmadd.wd"
        )

        def pair_products(left: Any, right: Any) -> Any:
            """Each word holds two integers. They are multiplied with the other word's, and added."""
            halves = [
                build.call(
                    multiply,
                    [build.bitcast(build.shuffle_vector(side, side, eight(part)), shorts) for side in (left, right)],
                )
                for part in (list(range(8)), list(range(8, 16)))
            ]
            return build.shuffle_vector(*halves, words(list(range(LANES))))

        step, weight = (build.load(at(x_terms, floats, index(row)), align=4) for row in (STEP, WEIGHT))
        best, second, nearest = (cgutils.alloca_once_value(build, floats([math.inf] * LANES)) for _ in range(3))
        sums = [cgutils.alloca_once(build, words) for _ in range(GROUP)]
        with cgutils.for_range(build, groups) as group:
            for total in sums:
                build.store(words([0] * LANES), total)
            with cgutils.for_range(build, pairs) as pair:
                values = build.load(at(x, words, pair.index), align=2)
                for n, total in enumerate(sums):
                    place = at(c, word, build.add(build.mul(group.index, pairs), pair.index), GROUP, n)
                    products = pair_products(values, spread(build.load(place, align=2)))
                    build.store(build.add(build.load(total), products), total)
            for n, total in enumerate(sums):
                terms = [
                    spread(build.load(at(c_terms, single, group.index, 3 * GROUP, row * GROUP + n))) for row in range(3)
                ]
                product = build.fmul(build.fmul(build.sitofp(build.load(total), floats), step), terms[STEP])
                score = build.fsub(build.fsub(terms[BIAS], product), build.fmul(weight, terms[WEIGHT]))
                build.store(score, at(scores, floats, group.index, GROUP, n), align=4)
                so_far = build.load(best)
                runner_up = build.load(second)
                wins = build.fcmp_ordered("<", score, so_far)
                loser = build.select(build.fcmp_ordered(">", so_far, score), so_far, score)
                build.store(build.select(build.fcmp_ordered("<", loser, runner_up), loser, runner_up), second)
                build.store(build.select(wins, score, so_far), best)
                number = spread(build.sitofp(build.add(build.mul(group.index, index(GROUP)), index(n)), single))
                build.store(build.select(wins, number, build.load(nearest)), nearest)
        for row, kept in enumerate((best, second, nearest)):
            build.store(build.load(kept), at(ranks, floats, index(row)), align=4)
        return context.get_dummy_value()

    return types.void(x, x_terms, c, c_terms, scores, ranks), emit


score_strip: Any = intrinsic(_score_strip)
