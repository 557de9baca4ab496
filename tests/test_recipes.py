"""The files in workers/deploy, as far as they can be checked without running them."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import yaml
from dask.utils import parse_bytes
from distributed.cli import dask_scheduler, dask_worker

from gpuflow_workers.contract.metrics import GAUGES, Metrics

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "workers/deploy"


def read(name):
    return list(yaml.safe_load_all((DEPLOY / name).read_text()))


(COMPOSE,) = read("compose.yaml")
SCHEDULER, SERVICE, WORKERS, POLICY = (part["spec"] for part in read("kubernetes.yaml"))
PODS = [SCHEDULER["template"], WORKERS["template"]]
BOARD = json.loads((DEPLOY / "grafana/boards/gpuflow.json").read_text())
QUERIES = [target["expr"] for panel in BOARD["panels"] for target in panel["targets"]]


def check(tool, *arguments):
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    run = subprocess.run([tool, *arguments], cwd=DEPLOY, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize(
    "command",
    [
        "bash -n slurm.sbatch",
        "shellcheck slurm.sbatch",
        "docker-compose --profile * config --quiet",
        "promtool check config prometheus/prometheus.yml",
        "promtool test rules prometheus/alerts.test.yml",
    ],
)
def test_its_own_tool_accepts_a_recipe(command):
    check(*command.split())


def test_a_slurm_job_has_a_key_of_its_own(tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\nshift 2\nexec "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    job = """if True:
        import os, gpuflow as gf
        with gf.Engine(os.environ["DASK_SCHEDULER_ADDRESS"]) as engine:
            print(*engine.stats(), int(gf.arange(4).sum()))
    """
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    slurm = {"SLURM_JOB_NUM_NODES": "1", "SLURM_CPUS_PER_TASK": "1", "PATH": path}
    command = ["bash", DEPLOY / "slurm.sbatch", "python", "-c", job]
    run = subprocess.run(command, env=os.environ | slurm, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert re.search(r"^tls://127.0.0.1:\d+ 6$", run.stdout, re.M)
    assert "tcp://" not in run.stderr and "PRIVATE KEY" not in run.stdout + run.stderr


def test_the_boards_queries_are_promql(tmp_path):
    rules = [
        {"record": f"query_{number}", "expr": re.sub(r"\[\$__\w+\]", "[1m]", query)}
        for number, query in enumerate(QUERIES)
    ]
    (tmp_path / "board.yml").write_text(yaml.dump({"groups": [{"name": "board", "rules": rules}]}))
    check("promtool", "check", "rules", tmp_path / "board.yml")


def test_the_board_and_the_alerts_name_real_metrics():
    of_workers = {f.name if f.name in GAUGES else f"{f.name}_total" for f in fields(Metrics)}
    of_jobs = {"jobs", "jobs_ended_total", "solves_total", "recoveries_total"}
    gauges = "progress_ratio", "residual", "iterations", "left_seconds", "silent_seconds"
    of_oldest = {f"job_{gauge}" for gauge in gauges}
    text = json.dumps([BOARD, read("prometheus/alerts.yml")])
    used = set(re.findall(r"gpuflow_(\w+)", text))
    assert used and used <= of_workers | of_jobs | of_oldest


def test_nothing_is_published_beyond_loopback():
    ports = [port for service in COMPOSE["services"].values() for port in service.get("ports", [])]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)
    assert SERVICE["type"] == "ClusterIP"


def test_kubernetes_selectors_find_their_pods():
    def selected(labels):
        return [pod for pod in PODS if labels.items() <= pod["metadata"]["labels"].items()]

    assert selected(POLICY["podSelector"]["matchLabels"]) == PODS
    assert selected(SERVICE["selector"]) == [SCHEDULER["template"]]
    for deployment in (SCHEDULER, WORKERS):
        assert selected(deployment["selector"]["matchLabels"]) == [deployment["template"]]


def test_shared_memory_holds_nccls_buffers_for_16_gpus_without_peer_access():
    """Each direction of a pair has two channels, with a buffer for each of three protocols."""
    needed = 16 * 15 * 2 * (4 * 2**20 + 512 * 2**10 + 4800 * 2**10)
    (volume,) = WORKERS["template"]["spec"]["volumes"]
    assert parse_bytes(volume["emptyDir"]["sizeLimit"]) > needed
    assert parse_bytes(COMPOSE["services"]["gpu-workers"]["shm_size"]) > needed


def test_what_compose_mounts_and_the_image_installs_is_there():
    mounts = [v for service in COMPOSE["services"].values() for v in service.get("volumes", [])]
    mounted = [DEPLOY / mount.partition(":")[0] for mount in mounts if mount.startswith("./")]
    copied = [ROOT / x for x in re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)]
    assert mounted and copied and [x for x in (*mounted, *copied) if not x.exists()] == []


@pytest.mark.parametrize(
    "kind", ["scheduler", "worker", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_dask_has_the_options_that_the_recipes_use(kind):
    if kind == "cuda":
        from dask_cuda.cli import worker as program
    else:
        program = (dask_scheduler if kind == "scheduler" else dask_worker).main
    commands = [service.get("command", []) for service in COMPOSE["services"].values()]
    commands += [pod["spec"]["containers"][0]["args"] for pod in PODS]
    used = {word for words in commands if words[1:2] == [kind] for word in words if "--" in word}
    known = {name for option in program.params for name in (*option.opts, *option.secondary_opts)}
    assert used and used <= known
