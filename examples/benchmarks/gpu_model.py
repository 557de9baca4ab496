"""A model of CG on more GPUs than are at hand: measured kernels, and assumed links."""

from typing import NamedTuple

from measure import print_rows
from on_workers import System

import gpuflow as gf


class Link(NamedTuple):
    name: str
    gigabytes_a_second: float
    exchange_microseconds: float
    all_gather_microseconds: float


NVLINK = Link("NVLink", 300, 10, 15)
INFINIBAND = Link("InfiniBand", 40, 20, 40)
GPUS_A_HOST = 8
MODELLED_GPUS = (8, 64)
ALL_GATHERS = 2
HALO_PLANES = 2


def time_kernels(problem, device, repeats):
    """Microseconds for a CG iteration, and for a product, in this process."""
    with gf.Engine(device=device):
        system = System(problem)
        system.check(*system.solve(10))

        def products(steps):
            # A step of diffusion, so that x neither overflows nor vanishes.
            gf.loop(lambda x: x - 0.05 * (system.A @ x), system.b, steps=steps).persist()

        return system.microseconds(system.solve, repeats), system.microseconds(products, repeats)


def predict(side, gpus, device, repeats):
    share = f"diffusion3d:{round(side / gpus ** (1 / 3))}"
    kernels, product = time_kernels(share, device, repeats)
    link = NVLINK if gpus <= GPUS_A_HOST else INFINIBAND
    halo_bytes = HALO_PLANES * side**2 * 8
    halo = link.exchange_microseconds + halo_bytes / link.gigabytes_a_second / 1e3
    interior = product * max(0, 1 - HALO_PLANES * gpus / side)
    exposed, all_gathers = max(0, halo - interior), ALL_GATHERS * link.all_gather_microseconds
    iteration = kernels + exposed + all_gathers
    return {
        "GPUs": gpus,
        "Link": link.name,
        "A rank's share": f"`{share}`",
        "Kernels (measured)": f"{kernels:,.0f}",
        "Product (measured)": f"{product:,.0f}",
        "Halo MB": f"{halo_bytes / 1e6:.2f}",
        "Halo": f"{halo:,.0f}",
        "Halo not hidden": f"{exposed:,.0f}",
        "All-gathers": f"{all_gathers:,.0f}",
        "Modelled iteration": f"{iteration:,.0f}",
        "In kernels": f"{kernels / iteration:.0%}",
    }


def print_model(side, device, repeats):
    rows = [predict(side, gpus, device, repeats) for gpus in MODELLED_GPUS]
    print(f"\nMODEL, not a measurement: a CG iteration on `diffusion3d:{side}`, microseconds")
    if device != "cuda":
        print("The kernels were timed on the CPU, so these figures say nothing of GPUs.")
    print_rows(rows)
    print(f"""
An iteration is the kernels, {ALL_GATHERS} all-gathers, and the part of one halo exchange that \
outlasts the product's interior. It assumes:

- Ranks hold equal slabs, and each sends and receives {HALO_PLANES} planes over the slowest link.
- A slab's kernels take as long as those of a cube of as many rows on one device. That is \
optimistic where only the cube's columns fit 16-bit offsets.
- A host has {GPUS_A_HOST} GPUs, each with its own network adapter. No rank waits for a slower one.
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
