"""Which checks are dropped, and which calls are shown to keep apart."""

import os
import random

import numpy as np
import pytest

import gpuflow as gf
from gpuflow_workers.language.over import Over
from tests.workers.language.running import kernel_of

SEEDS = 50 * int(os.environ.get("GPUFLOW_TEST_SEEDS", 4))


def over(text, size=12):
    arrays = np.zeros(48), np.zeros((12, 4)), np.arange(12), np.zeros((4, 3, 3))
    return Over(kernel_of("i, a, m, x, c, n", *text.split("; "))._ir, size, (*arrays, 4))


@pytest.mark.parametrize(
    "text",
    [
        "a[i] += x[i] * n",
        "a[2 * i + 1] = a[2 * i] + a[2 * i + 4]",
        "a[i + 3 * n] = a[i]",
        "a[-1 - i] = x[i - 1] + 1 / (i + 1)",
        "if i + 1 < len(x): a[i] = x[i + 1]",
        "if 0 < i < len(x) - 1 and not n == 0: a[i] = x[i + 1] - x[i - 1] + i // n",
        "a[i] = x[min(i + 1, len(x) - 1)] + x[(i + n) % len(x)] + x[x[i] & 7]",
        "k = x[i]; if k < 0 or k >= len(x): return; a[i] = x[k]",
        "for j in range(m.shape[1]): m[i, j] = m[i, j - 1]",
        "for j in range(i, n): m[i, j] = j",
        "for j in range(n): a[j * len(x) + i] = j",
        "for j in range(n * i, n * i + n): a[j] = j",
        "for j in range(i, len(a), len(x)): a[j] = j",
        "for j in range(len(x) - 1, -1, -1): a[i] += x[j]",
        "j = 0; while j < n:;     m[i, j] = j;     j += 1",
        "m[i // n + 1, i % n] = i",
        "c[i // 3 // 3, i // 3 % 3, i % 3] = i",
        "if i == 0: a[40] = x[0]; else: a[i] = 2",
        "a[0] = n",
        "if x[i] > 3: a[0] = 1",
        "x[0] += i",
    ],
)
def test_ordinary_kernels_need_no_check(text):
    assert not over(text).may_fail


@pytest.mark.parametrize(
    "text", ["a[i] = x[i + 1]", "a[i] = x[x[i]]", "a[i] = 1 / i", "a[i] = x[-2 - i]"]
)
def test_a_check_that_may_fail_stays(text):
    assert over(text).may_fail and not over(text).claim_words


@pytest.mark.parametrize(
    "text",
    ["a[0] = i", "a[i] = a[i + 1]", "a[x[i]] = i", "a[0] += 1", "a[i // 2] = i", "x[0] += x[1]"],
)
def test_cells_that_calls_may_share_are_claimed(text):
    assert over(text).claim_words and not over(text.replace("x[i]", "i"), size=1).may_fail


class Watched:
    """An array that notes which calls use each of its cells."""

    def __init__(self, cells, log):
        self.cells, self.log, self.shape = cells, log, cells.shape

    def __len__(self):
        return len(self.cells)

    def __getitem__(self, index):
        self.log.append((int(self.cells[index]), False))
        return 0.0

    def __setitem__(self, index, value):
        self.log.append((int(self.cells[index]), True))


def random_index(choose, names, depth=2):
    if not depth:
        return choose([*names, "i", "i", "n", "1", "2"])
    a, b = (random_index(choose, names, choose(range(depth))) for _ in range(2))
    k = choose(["2", "3", "4", "n", "-2"])
    forms = [f"({a} + {b})", f"({a} - {b})", f"({a} * {k})", f"({a} // {k})", f"({a} % {k})", a]
    forms += [f"min({a}, {b})", f"max({a}, {b})", f"({a} & 3)", f"({a} >> 1)", f"abs({a})", a]
    return choose([*forms, f"({a} if {b} > 2 else {k})", f"np.int8({a})", f"(~{a})"])


def random_lines(choose):
    lines, names, depth = ["t = i"], ["t"], 0
    for _ in range(choose([1, 2, 3, 4])):
        a, b, c = (random_index(choose, names, choose([0, 1, 1, 2])) for _ in range(3))
        sign, join = choose(["<", "<=", "==", "!=", ">"]), choose(["and", "or", "and not"])
        opening = choose([
            f"if {a} {sign} {b}:", f"if {a} {sign} {b} {join} {c} < len(a):", f"if {a}:",
            f"for j in range({a}, {b}, {choose(['1', '1', '-1', '3', 'n'])}):", f"t = {a}",
            f"if {a} {sign} {b}: return", f"if {a} {sign} {b}: t += 1",
        ])  # fmt: skip
        lines.append("    " * depth + opening)
        depth += opening.endswith(":")
        names += ["j"] * opening.startswith("for")
    places = [
        choose(["a[{}]", "b[{}]", "m[{}, {}]"]).format(
            *(random_index(choose, names, choose([0, 1, 2])) for _ in range(2))
        )
        for _ in range(2)
    ]
    return [*lines, "    " * depth + f"{places[0]} = {places[1]} + i", "    " * depth + "t += 1"]


def test_what_is_proved_of_random_kernels_holds_in_python():
    safe = apart = 0
    for seed in range(SEEDS):
        choose = random.Random(seed).choice
        lines, size, n = random_lines(choose), choose([2, 5, 9]), choose([1, 2, 3, 5])
        kernel, start, step = kernel_of("i, a, b, m, n", *lines), choose([0, 1, 20]), choose([1, 2])

        def views(whole, start=start, step=step):
            return whole[:14], whole[start::step][:11], whole[30:].reshape(10, 5)

        try:
            proved = Over(kernel._ir, size, (*views(np.zeros(80)), n))
        except gf.InputError as error:
            assert "does not fit" in str(error)
            continue
        users, writers, raised = {}, set(), False
        for i in range(size):
            log = []
            try:
                with np.errstate(all="ignore"):
                    kernel(i, *(Watched(cells, log) for cells in views(np.arange(80))), n)
            except (IndexError, ArithmeticError):
                raised = True
            for cell, writes in log:
                users.setdefault(cell, set()).add(i)
                writers |= {cell} if writes else set()
        races = any(len(users[cell]) > 1 for cell in writers)
        assert proved._checks or not raised, (seed, lines)
        assert proved.claim_words or not races, (seed, lines)
        safe, apart = safe + (not proved._checks), apart + (not proved.claim_words)
    assert min(safe, apart) > SEEDS / 3
