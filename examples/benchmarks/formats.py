"""Times the product in gpuflow's default format beside prepared cuSPARSE, on matrices of all kinds.

python examples/benchmarks/formats.py [PROBLEM ...]

A problem is a Matrix Market file, a folder of them, an edge list, or NAME:SIZE[:DTYPE].
"generated", which is the default, stands for those of GENERATED.

A step with a rectangular matrix is a pair of products, with the matrix and with its transpose. The
manual's figures are for these public matrices:

- From the SuiteSparse Matrix Collection: 1138_bus, add32, bayer10, bcspwr10, bcsstk13, bcsstk16,
  cryg2500, gr_30_30, hangGlider_2, mhd1280b, orsirr_1, s3rmt3m3, sherman5, tuma1, well1850,
  well1850_b, west0479 and young1c.
- From Ginkgo's tests: ani4.
- From SNAP: wiki-Vote, ca-GrQc and email-Eu-core.
"""

from pathlib import Path

import cupy
import problems
from measure import microseconds, named_problems, print_rows
from products import Products

import gpuflow as gf

GENERATED = (
    "rmat:14",
    "rmat:18",
    "bricks:70",
    "uniform:2000000",
    "bordered:1000000",
    "poisson2d:1024:float32",
    "diffusion27:128:float32",
    "mesh2d:2000000:float32",
)


def row(name):
    matrix = problems.load(name)
    with gf.Engine(device="cuda"):
        products = Products(matrix)
        times, formats = products.race(), products.formats()
    ratio = times["prepared cuSPARSE"] / times["gpuflow"]
    notes = [", complex"] * (matrix.dtype.kind == "c") + [", a pair"] * (len(set(matrix.shape)) > 1)
    return {
        "Product, µs": f"`{Path(name).name.split('.')[0]}`{''.join(notes)}",
        "Rows": f"{matrix.shape[0]:,}",
        "Entries": f"{matrix.nnz:,}",
        "Format": formats,
        **{who: microseconds(time) for who, time in times.items()},
        "cuSPARSE / gpuflow": f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}**",
    }


def main(arguments):
    names = [
        name for given in arguments for name in (GENERATED if given == "generated" else [given])
    ]
    with cupy.cuda.Stream(non_blocking=True):
        print_rows(map(row, problems.expand(names)))


if __name__ == "__main__":
    main(named_problems(__doc__, ["generated"]))
