"""A model of CG on more GPUs than are at hand: measured kernels, and assumed links.

An iteration is the kernels, an all-gather for each reduction, and the part of the halo's time that
outlasts the product over the interior rows. The kernels are timed on a cube with one rank's number
of rows, which has no halo.
"""

from functools import partial
from typing import NamedTuple

from measure import print_rows, require_close
from on_workers import System

import gpuflow as gf
from gpuflow.linalg.reduction_cost import break_even


class Link(NamedTuple):
    name: str
    gigabytes_a_second: float
    exchange_microseconds: float
    all_gather_microseconds: float


NVLINK = Link("NVLink", 300, 10, 15)
INFINIBAND = Link("InfiniBand", 40, 20, 40)
GPUS_A_HOST = 8
MODELLED_GPUS = (8, 64)
ALL_GATHERS = (2, 1)
"""In an iteration of each form of CG."""
HALO_PLANES = 2


def time_kernels(problem, repeats):
    """Microseconds in this process: for a CG iteration by its all-gathers, and for a product."""
    with gf.Engine(device="cuda"):
        system = System(problem)
        solves = {count: partial(system.solve, reductions=count) for count in ALL_GATHERS}
        classic, single = (system.check(*solve(10)) for solve in solves.values())
        for name, ours, expected in zip(("residual", "energy"), single, classic, strict=True):
            require_close(f"the {name} with one reduction", ours, expected)

        def products(steps):
            # A step of diffusion, so that x neither overflows nor vanishes.
            gf.loop(lambda x: x - 0.05 * (system.A @ x), system.b, steps=steps).persist()

        kernels = {count: system.microseconds(solve, repeats) for count, solve in solves.items()}
        return kernels, system.microseconds(products, repeats)


def predict(side, gpus, repeats):
    """A row for each form of CG."""
    share = f"diffusion3d:{round(side / gpus ** (1 / 3))}"
    forms, product = time_kernels(share, repeats)
    link = NVLINK if gpus <= GPUS_A_HOST else INFINIBAND
    halo_bytes = HALO_PLANES * side**2 * 8
    halo = link.exchange_microseconds + halo_bytes / link.gigabytes_a_second / 1e3
    interior = product * max(0, 1 - HALO_PLANES * gpus / side)
    exposed = max(0, halo - interior)
    chosen = 1 if 8 * side**3 < break_even("nccl", "cuda", gpus) else 2
    for count, kernels in forms.items():
        all_gathers = count * link.all_gather_microseconds
        iteration = kernels + exposed + all_gathers
        yield {
            "GPUs": gpus,
            "Link": link.name,
            "A rank's share": f"`{share}`",
            "Reductions": f"{count} (chosen)" if count == chosen else count,
            "Kernels (measured)": f"{kernels:,.0f}",
            "Product (measured)": f"{product:,.0f}",
            "Halo MB": f"{halo_bytes / 1e6:.2f}",
            "Halo": f"{halo:,.0f}",
            "Halo not hidden": f"{exposed:,.0f}",
            "All-gathers": f"{all_gathers:,.0f}",
            "Modelled iteration": f"{iteration:,.0f}",
            "In kernels": f"{kernels / iteration:.0%}",
        }


def print_model(side, repeats):
    rows = [row for gpus in MODELLED_GPUS for row in predict(side, gpus, repeats)]
    print(f"\nMODEL, not a measurement: a CG iteration on `diffusion3d:{side}`, microseconds")
    print_rows(rows)
    print(f"""
An iteration is the kernels, an all-gather for each reduction, and the part of one halo exchange \
that outlasts the product's interior. It assumes:

- Ranks hold equal slabs, and each sends and receives {HALO_PLANES} planes over the slowest link.
- A slab's kernels take as long as those of a cube of as many rows on one device. That is \
optimistic where only the cube's columns fit 16-bit offsets.
- A host has {GPUS_A_HOST} GPUs, each with its own network adapter. No rank waits for a slower one.
- An all-gather of five numbers a rank takes as long as one of a single number.
- The links are as below. These figures are not measured.""")
    print_rows(
        [
            {
                "Assumed link": link.name,
                "GB/s a GPU, each way": link.gigabytes_a_second,
                "Microseconds an exchange": link.exchange_microseconds,
                "Microseconds an all-gather": link.all_gather_microseconds,
            }
            for link in (NVLINK, INFINIBAND)
        ]
    )
