"""Wavefront reconstruction from a Shack-Hartmann sensor, as in a telescope's adaptive optics.

Each of 40 x 40 lenslets makes a spot on its own 8 x 8 pixels, off centre by the wavefront's slope
there. The spots' centroids are 3,200 slopes, which a least-squares reconstructor turns into the
amplitudes of the wavefront's modes. The next frame travels to the devices while this one is used.

    python examples/adaptive_optics.py --streams 3
"""

import argparse
import sys

import dask.config
import numpy as np

import gpuflow as gf

LENSLETS = 40
PIXELS = 8
ORDERS = 12
SPOT_WIDTH = 0.8  # a standard deviation, in pixels
PHOTONS = 2000  # in a spot
TOLERANCE = 0.02  # photon noise causes an error of about 1%

# Each pixel's offset from the centre of its sub-aperture.
PIXEL_Y, PIXEL_X = np.indices((PIXELS, PIXELS), np.float32).reshape(2, -1) - (PIXELS - 1) / 2
# Mode (m, n) is cos(m pi x) cos(n pi y) on the unit square. No sensor sees (0, 0), the piston.
ORDER_Y, ORDER_X = np.indices((ORDERS, ORDERS)).reshape(2, -1)[:, 1:]


def interaction_matrix():
    """Each mode's mean slope over each lenslet: a row for each x slope, then for each y slope."""
    edges = np.linspace(0, 1, LENSLETS + 1)[:, None]

    def value_and_slope(order):
        value = np.diff(edges * np.sinc(order * edges), axis=0) * LENSLETS
        return value, np.diff(np.cos(np.pi * order * edges), axis=0) * LENSLETS

    (fx, dfx), (fy, dfy) = value_and_slope(ORDER_X), value_and_slope(ORDER_Y)
    return np.concatenate([fy[:, None] * dfx, dfy[:, None] * fx]).reshape(2 * LENSLETS**2, -1)


def turbulence(count):
    """A row of amplitudes for each frame, with Kolmogorov's spectrum and fine modes the fastest."""
    frequency = np.hypot(ORDER_X, ORDER_Y)
    phase = np.random.default_rng(0).uniform(0, 2 * np.pi, len(frequency))
    time = np.arange(count)[:, None]
    return 0.1 * frequency ** (-11 / 6) * np.cos(0.05 * frequency * time + phase)


def camera(wavefronts, interaction):
    """Yields frames with photon noise. A frame has a row of 64 pixels for each sub-aperture."""
    random = np.random.default_rng(1)
    for amplitudes in wavefronts:
        x, y = (interaction @ amplitudes).reshape(2, -1, 1)
        spots = np.exp(-((PIXEL_X - x) ** 2 + (PIXEL_Y - y) ** 2) / (2 * SPOT_WIDTH**2))
        yield random.poisson(PHOTONS / (2 * np.pi * SPOT_WIDTH**2) * spots).astype(np.float32)


def amplitudes_in(frame, reconstructor):
    """The same function serves NumPy's arrays and gpuflow's."""
    flux = frame.sum(axis=1)
    return reconstructor @ np.concatenate([frame @ PIXEL_X / flux, frame @ PIXEL_Y / flux])


def reconstruct(frames, count, reconstructor):
    """The amplitudes in the first `count` of `frames`, which may be a live source."""

    def step(state, _):
        frame = gf.feed(frames, like=np.empty((LENSLETS**2, PIXELS**2), np.float32))
        return state, amplitudes_in(frame, reconstructor)

    return gf.scan(step, (), steps=count)[1].compute()


def relative_error(found, expected):
    """That of the worst frame."""
    return np.max(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))


def main(count=200):
    """Runs on the current engine, and returns whether the wavefronts were recovered."""
    interaction, wavefronts = interaction_matrix(), turbulence(count)
    reconstructor = np.linalg.pinv(interaction).astype(np.float32)
    frames = list(camera(wavefronts, interaction))
    print(f"{count} frames, {len(interaction):,} slopes, {len(reconstructor)} modes")
    found = reconstruct(frames, count, reconstructor)
    from_numpy = relative_error(found, [amplitudes_in(f, reconstructor) for f in frames])
    from_truth = relative_error(found, wavefronts)
    verified = from_numpy <= 1e-4 and from_truth <= TOLERANCE
    print(f"off NumPy by {from_numpy:.1e}, and the true wavefront by {from_truth:.2%}: ", end="")
    print("verified" if verified else "WRONG")
    return verified


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frames", type=int, default=200)
    parser.add_argument("--streams", type=int, help="stripe each frame over so many streams")
    parser.add_argument("--workers", type=int, help="start a local cluster of so many workers")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu", "reference"])
    options = parser.parse_args()
    if options.streams is not None:  # an engine reads this as it opens
        dask.config.set({"gpuflow.transfer-streams": options.streams})
    with gf.Engine(workers=options.workers, device=options.device):
        sys.exit(0 if main(options.frames) else 1)
