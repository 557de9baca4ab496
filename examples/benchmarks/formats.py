"""Times the product in gpuflow's default format beside prepared cuSPARSE, on matrices of all kinds.

python examples/benchmarks/formats.py [PROBLEM ...]

A problem is a Matrix Market file, a folder of them, an edge list, or NAME:SIZE[:DTYPE].
"generated", which is the default, stands for those of GENERATED.
"""

import sys
from pathlib import Path

import cupy
import problems
from measure import microseconds, print_rows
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
    print(f"timing {name}", file=sys.stderr)
    matrix = problems.load(name)
    with gf.Engine(device="cuda"):
        products = Products(matrix)
        times, formats = products.race(), products.formats()
    ratio = times["prepared cuSPARSE"] / times["gpuflow"]
    notes = [", complex"] * (matrix.dtype.kind == "c") + [", a pair"] * (len(set(matrix.shape)) > 1)
    return {
        "Product": f"`{Path(name).name.split('.')[0]}`{''.join(notes)}",
        "Rows": f"{matrix.shape[0]:,}",
        "Entries": f"{matrix.nnz:,}",
        "Format": formats,
        **{who: microseconds(time) for who, time in times.items()},
        "cuSPARSE / gpuflow": f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}**",
    }


def main(arguments):
    gpu = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{gpu}, CuPy {cupy.__version__}, microseconds")
    names = [
        name for given in arguments for name in (GENERATED if given == "generated" else [given])
    ]
    with cupy.cuda.Stream(non_blocking=True):
        print_rows(map(row, problems.expand(names)))


if __name__ == "__main__":
    main(sys.argv[1:] or GENERATED)
