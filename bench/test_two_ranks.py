"""Two ranks that share the tiles of one batch, against one rank that has the whole batch."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest
from harness import machine
from harness.race import Contender, errors_above
from harness.results import ONE_RANK, TWO_RANKS
from workloads import ranks
from workloads.cases import REST, Case, Setting
from workloads.ops import OPS

CASE = Case("mk_mmd", (8000, 8000, 256))


@pytest.mark.row(CASE.op, REST)
@pytest.mark.skipif(machine.GPU_PLAN, reason="these ranks compute on the CPU")
def test_two_ranks(measure: Callable[..., None], tmp_path: Path) -> None:
    with ranks.started(CASE, tmp_path / "store") as step:
        contenders = {
            ONE_RANK: Contender(partial(step, 1), "ours", is_comparable=False),
            TWO_RANKS: Contender(partial(step, 2), "ours"),
        }
        judge = partial(errors_above, lambda timing: Setting.tolerance)
        shape = OPS[CASE.op].describe(CASE)
        measure("ranks of one thread", shape, contenders, partial(step, 1), judge=judge)
