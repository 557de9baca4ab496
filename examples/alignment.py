"""Banded alignment of DNA reads to a genome, through the ordered queue.

Exact seeds propose places for each read, most of them wrong. Each candidate is a unit: a step
aligns 32 more bases, and gives up as soon as the score is hopeless. Files are read by Biopython.

    python examples/alignment.py                        # simulated reads
    python examples/alignment.py genome.fa reads.fq.gz
"""

import argparse
import sys
import zlib

import fsspec
import numpy as np

import gpuflow as gf

BAND, WINDOW = 16, 32
MATCH, MISMATCH, GAP = 2, -3, -4
SLACK = 24
"""A candidate is hopeless once its score is this far below half a point a base."""
SEED, SEEDS_A_READ, MOST_PLACES = 11, 3, 32
SCRATCH = {"band": (BAND, np.int32)}

# A base is one bit of four, so two match if they share one. N, and any other letter, has none.
CODES = np.zeros(256, np.uint8)
CODES[list(b"ACGTUacgtu")] = [1, 2, 4, 8, 8] * 2
COMPLEMENTS = np.array([0, 8, 4, 0, 2, 0, 0, 0, 1], np.uint8)


def packed(bases):
    """Sixteen bases to a word, since a GPU's threads read scattered bytes slowly."""
    bases = np.pad(bases, (0, 64 - len(bases) % 16))
    return (bases[::2] | bases[1::2] << 4).view("<i8")


@gf.kernel
def sixteen(words, first):
    word, shift = first >> 4, int(first & 15) * 4
    return np.uint64(words[word]) >> shift | np.uint64(words[word + 1]) << 64 - shift


@gf.kernel
def add_row(band, hits):
    for j in range(BAND):
        score = band[j] + np.int32(MATCH if hits >> 4 * j & 15 else MISMATCH)
        if j > 0:
            score = max(score, band[j - 1] + GAP)
        if j < BAND - 1:
            score = max(score, band[j + 1] + GAP)
        band[j] = score


@gf.kernel
def extend(unit, reads, genome):
    """`band[j]` is the best score that ends j places along the band, after `done` bases."""
    stop = min(unit.done + WINDOW, unit.length)
    for first in range(unit.done, stop, 16):
        bases = sixteen(reads, unit.start + first)
        under, coming = (
            sixteen(genome, unit.place + first),
            sixteen(genome, unit.place + first + 16),
        )
        for _ in range(min(16, stop - first)):
            add_row(unit.band, under & (bases & 15) * 0x1111111111111111)
            bases, under, coming = bases >> 4, under >> 4 | coming << 60, coming >> 4
    unit.done = stop
    unit.score = unit.band[0]
    for j in range(1, BAND):
        unit.score = max(unit.score, unit.band[j])
    return stop < unit.length and unit.score > stop // 2 - SLACK


def plain_score(read, stretch):
    """The same alignment, written over the whole table, with no window, bits or queue."""
    table = np.full((len(read) + 1, len(stretch) + 2), -np.inf)
    table[0, :BAND] = 0
    for i, base in enumerate(read, 1):
        for j in range(i, i + BAND):
            pair = MATCH if base and base == stretch[j - 1] else MISMATCH
            gapped = max(table[i - 1, j], table[i, j - 1]) + GAP
            table[i, j] = max(table[i - 1, j - 1] + pair, gapped)
        if i % WINDOW == 0 and table[i].max() <= i // 2 - SLACK:
            return table[i].max()
    return table[-1].max()


def seeds_at(bases, starts):
    """Each seed as a number, or -1 if it has an N."""
    numbers, known = np.zeros(len(starts), np.int64), True
    for k in range(SEED):
        base = bases[starts + k]
        numbers, known = 4 * numbers + np.bitwise_count(base - 1) % 4, known & (base > 0)
    return np.where(known, numbers, -1)


def find_candidates(genome, reads, lengths):
    """Returns the units, and for each the number of its read."""
    starts = np.cumsum(lengths) - lengths
    index = seeds_at(genome, np.arange(len(genome) - SEED + 1))
    order = np.argsort(index, kind="stable")
    read = np.repeat(np.flatnonzero(lengths >= SEED), SEEDS_A_READ)
    offset = (
        (lengths[read] - SEED) * (1 + np.arange(len(read)) % SEEDS_A_READ) // (SEEDS_A_READ + 1)
    )
    wanted = seeds_at(reads, starts[read] + offset)
    first, last = (np.searchsorted(index[order], wanted, side) for side in ("left", "right"))
    hits = np.where(wanted < 0, 0, np.minimum(last - first, MOST_PLACES))
    seed = np.repeat(np.arange(len(read)), hits)
    found = order[first[seed] + np.arange(len(seed)) - (np.cumsum(hits) - hits)[seed]]
    pairs = np.unique(read[seed] * len(genome) + found - offset[seed] - BAND // 2)
    read, place = np.divmod(pairs, len(genome))
    zeros = np.zeros(len(read), np.int32)
    units = {"start": starts[read], "length": lengths[read].astype(np.int32), "place": place}
    return units | {"done": zeros, "score": zeros}, read


def both_strands(genome, reads, lengths):
    """Pads the genome so that no band leaves it, and appends the reads' reverse complements."""
    padding = np.zeros(lengths.max(initial=0) + BAND, np.uint8)
    genome = np.concatenate([padding, genome, padding])
    return genome, np.concatenate([reads, COMPLEMENTS[reads[::-1]]]), np.r_[lengths, lengths[::-1]]


def simulate(size, count, seed=0):
    """A random genome, and reads of 40 to 2,000 bases with 3% substitutions and 0.4% gaps."""
    random = np.random.default_rng(seed)
    genome = 1 << random.integers(4, size=size, dtype=np.uint8)
    lengths = random.lognormal(5.3, 0.8, count).clip(40, 2000).astype(int)
    luck = random.integers(1000, size=lengths.sum(), dtype=np.int16)
    travelled = np.cumsum(1 + (luck < 2).astype(np.int8) - (luck >= 998))
    origins = random.integers(size - 2100, size=count) - travelled[np.cumsum(lengths) - lengths]
    reads = genome[np.repeat(origins, lengths) + travelled]
    changed = np.flatnonzero(abs(luck - 500) < 15)
    reads[changed] = COMPLEMENTS[reads[changed]]
    return genome, reads, lengths


def read_sequences(path, format):
    from Bio import SeqIO

    try:
        with fsspec.open(path, "rt", compression="infer", encoding="utf-8-sig") as file:
            records = [bytes(record.seq) for record in SeqIO.parse(file, format)]
    except (OSError, EOFError, ValueError, zlib.error) as error:
        sys.exit(f"{path} cannot be read as {format.upper()}: {error}")
    if not records:
        sys.exit(f"{path} has no {format.upper()} record")
    return [CODES[np.frombuffer(record, np.uint8)] for record in records]


def load(fasta, fastq):
    """A run of Ns keeps a read from matching across two of the genome's sequences."""
    parts, reads = read_sequences(fasta, "fasta"), read_sequences(fastq, "fastq")
    genome = np.concatenate([np.pad(part, (0, 2 * BAND)) for part in parts])
    return genome, np.concatenate(reads), np.array(list(map(len, reads)))


def main(genome, reads, lengths, checked=100):
    """Returns each read's best score, 0 if it has none, and whether the check passed."""
    count = len(lengths)
    genome, reads, lengths = both_strands(genome, reads, lengths)
    units, read = find_candidates(genome, reads, lengths)
    done = gf.run_units(extend, units, packed(reads), packed(genome), scratch=SCRATCH)
    scores, aligned = gf.sync_out(done["score"], done["done"] == done["length"])
    aligned &= scores > units["length"] // 2

    best = np.zeros(count, int)
    np.maximum.at(best, np.minimum(read, 2 * count - 1 - read)[aligned], scores[aligned])
    print(f"{count:,} reads, {len(read):,} candidates, {np.count_nonzero(best):,} reads aligned")
    print(f"{np.count_nonzero((best == MATCH * lengths[:count]) & (best > 0)):,} match exactly")

    sample = np.random.default_rng(0).permutation(len(read))[:checked]
    starts, sizes, places = (units[name][sample] for name in ("start", "length", "place"))
    expected = [
        plain_score(reads[start : start + size], genome[place : place + size + BAND - 1])
        for start, size, place in zip(starts, sizes, places, strict=True)
    ]
    verified = scores[sample].tolist() == expected
    print(f"{len(sample)} scores against the plain alignment: {'equal' if verified else 'WRONG'}")
    return best, verified


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fasta", nargs="?", help="the genome; plain or compressed")
    parser.add_argument("fastq", nargs="?", help="the reads; likewise")
    parser.add_argument("--workers", type=int, help="start a local cluster of so many workers")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu", "reference"])
    options = parser.parse_args()
    if options.fasta and not options.fastq:
        parser.error("give both a FASTA and a FASTQ file, or neither")
    data = load(options.fasta, options.fastq) if options.fasta else simulate(1_000_000, 2000)
    with gf.Engine(workers=options.workers, device=options.device):
        sys.exit(0 if main(*data)[1] else 1)
