import gzip

import numpy as np
import pytest

from examples import alignment
from tests.conftest import on
from tests.data import DATA, needs_data


@on("reference", "cpu", "cpu-1", "cpu-2", "cpu-3", "cuda", "cuda-nccl", "cuda-nccl-3")
def test_simulated_reads_get_the_plain_scores(engine):
    best, verified = alignment.main(*alignment.simulate(200_000, 12), checked=1000)
    assert verified and np.count_nonzero(best) >= 11


@needs_data
@on("cpu", "cuda")
@pytest.mark.parametrize(
    ("name", "exact"), [("reads_1_first1000.fq.gz", 104 + 94), ("longreads_first200.fq", 6 + 11)]
)
def test_phage_reads_include_every_exact_match(engine, name, exact):
    genome, reads, lengths = alignment.load(DATA / "dna/lambda_virus.fa", DATA / "dna" / name)
    best, verified = alignment.main(genome, reads, lengths, checked=30)
    assert verified and np.count_nonzero(best == 2 * lengths) == exact


@on("cpu")
def test_files_as_people_save_them(engine, tmp_path):
    genome = "".join(np.random.default_rng(0).choice(list("ACGT"), 300))
    reverse = genome[200:260][::-1].translate(str.maketrans("ACGT", "TGCA"))
    reads = [genome[:50], reverse, genome[130:170], "ACGT", "N" * 40, ""]
    fasta = f">one\n{genome[:70]}\n{genome[70:150]}\n\n>two\n{genome[150:].lower()}"
    fastq = "".join(f"@read\n{read}\n+\n{'@' * len(read)}\n" for read in reads) + "\n"
    (tmp_path / "g.fa").write_text(fasta, "utf-8-sig", newline="\r\n")
    (tmp_path / "r.fq.gz").write_bytes(gzip.compress(fastq.replace("\n", "\r\n").encode()))
    best, verified = alignment.main(*alignment.load(tmp_path / "g.fa", tmp_path / "r.fq.gz"))
    assert verified and best.tolist() == [100, 120, 0, 0, 0, 0]

    (tmp_path / "cut.fq").write_text(fastq[:80])
    for name, cause in (("cut.fq", "Lengths of sequence and quality"), ("g.fa", "start with '@'")):
        with pytest.raises(SystemExit, match=f"cannot be read as FASTQ: .*{cause}"):
            alignment.load(tmp_path / "g.fa", tmp_path / name)
